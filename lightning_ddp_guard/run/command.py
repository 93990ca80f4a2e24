"""The command line of `ddp-guard run`. Options reach the ranks as variables."""

import argparse
import os
import tempfile
from pathlib import Path

from lightning_ddp_guard import watching
from lightning_ddp_guard.core import options
from lightning_ddp_guard.report import terminal
from lightning_ddp_guard.run import child

_FLAGS = {
    "report_dir": ("FOLDER", "where the report goes; by default ddp_guard/ in the working folder"),
    "fail_on": ("SEVERITY", "the least severity that stops the job: error (the default), warning or never"),
    "ignore": ("RULES", "rule ids, or rule:glob, to leave out; may be repeated"),
    "fix": ("RULES", "make these repairs, or all safe ones; under a Lightning Trainer only"),
    "every_n_steps": ("N", "batches between audits; by default 100"),
    "hang_timeout": ("SECONDS", "without progress, before a hang is diagnosed; by default 120"),
    "on_hang": ("ACTION", "for a stalled rank: report (the default) or abort"),
    "reference_lr": ("RATE", "the peak learning rate that worked; with commas, one for each optimizer"),
    "reference_batch_size": ("N", "the global batch that it worked at"),
}
_LISTS = ("ignore", "fix")
_REMOTE_LAUNCHERS = ("srun", "mpirun", "mpiexec")
_NOT_WATCHED = (
    "warning: no rank was watched. The command made no torch.distributed process group and ran no Lightning Trainer,"
    " or its Python ignores PYTHONPATH (-I, -E, a container) or lacks this package."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ddp-guard run [OPTIONS] -- COMMAND ..."
    for name, (value, meaning) in _FLAGS.items():
        flags = f"--{name.replace('_', '-')}", f"--{name}"
        nargs, alone = ("?", "1") if name == "fix" else (None, None)
        parser.add_argument(flags[0], action="append", nargs=nargs, const=alone, metavar=value, help=meaning)
        if flags[0] != flags[1]:
            parser.add_argument(flags[1], action="append", help=argparse.SUPPRESS)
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
        variables |= {"PYTHONPATH": os.pathsep.join(paths), watching.MARKER_VARIABLE: marker.name}
        code = child.run(command, os.environ | variables)
        if code != child.NOT_STARTED and not Path(marker.name).read_bytes():
            terminal.show(terminal.remark(_NOT_WATCHED))
    return child.leave_as(code)


def _variables(arguments: argparse.Namespace) -> dict[str, str]:
    """Checked here, so that a typo fails before any rank has started."""
    listed = {name: values for name in _FLAGS if (values := getattr(arguments, name))}
    typed = {name: ",".join(values) if name in _LISTS else values[-1] for name, values in listed.items()}
    rates = typed.get("reference_lr")
    watching.parse_reference(rates and rates.replace(",", " ").split(), typed.get("reference_batch_size"))
    given = options.parse_given(**{name: text for name, text in typed.items() if not name.startswith("reference")})
    if "report_dir" in given and "://" not in (folder := str(given["report_dir"])):
        typed["report_dir"] = os.path.abspath(os.path.expanduser(folder))  # a rank may change its working folder
    return {f"DDP_GUARD_{name.upper()}": text for name, text in typed.items()}
