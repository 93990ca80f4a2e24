"""The command line of `ddp-guard run`. Options reach the ranks as variables."""

import argparse
import os
import tempfile
from pathlib import Path

from lightning_ddp_guard.core import config, options
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.run import child, flags

_REMOTE_LAUNCHERS = ("srun", "mpirun", "mpiexec")
_NOT_WATCHED = (
    "warning: no rank was watched. The command made no torch.distributed process group and ran no Lightning Trainer,"
    " or its Python ignores PYTHONPATH (-I, -E, a container) or lacks this package."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ddp-guard run [OPTIONS] -- COMMAND ..."
    flags.add(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as torchrun ... train.py")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    try:
        if not command:
            raise ValueError("give the command to watch, as in: ddp-guard run -- torchrun --nproc-per-node 8 train.py")
        variables = _variables(arguments)
        off = options.switched_off()
    except ValueError as error:
        terminal.show(terminal.remark(str(error)))
        return 2
    if off:
        return child.leave_as(child.run(command, os.environ))
    # Ranks on other machines see the working folder, and not this machine's temporary one.
    shared = Path(command[0]).name in _REMOTE_LAUNCHERS and os.access(".", os.W_OK)
    with tempfile.NamedTemporaryFile(prefix=".ddp-guard-", dir=os.getcwd() if shared else None) as marker:
        paths = filter(None, (str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")))
        variables |= {"PYTHONPATH": os.pathsep.join(paths), config.MARKER_VARIABLE: marker.name}
        code = child.run(command, os.environ | variables)
        if code != child.NOT_STARTED and not Path(marker.name).read_bytes():
            terminal.show(terminal.remark(_NOT_WATCHED))
    return child.leave_as(code)


def _variables(arguments: argparse.Namespace) -> dict[str, str]:
    typed, given, _ = flags.parse(arguments)
    if "report_dir" in given and "://" not in (folder := str(given["report_dir"])):
        typed["report_dir"] = os.path.abspath(os.path.expanduser(folder))  # a rank may change its working folder
    return {config.variable_of(name): text for name, text in typed.items()} | {config.FOLDER_VARIABLE: os.getcwd()}
