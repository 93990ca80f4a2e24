"""`ddp-guard check` and `ddp-guard parity`."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable

from lightning_ddp_guard.core.text import without_secrets
from lightning_ddp_guard.preflight import rules  # noqa: F401  (registers them)
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun
from lightning_ddp_guard.preflight.launch.options import ACCELERATORS, CheckOptions, ParityOptions, UserScript
from lightning_ddp_guard.report import run, terminal
from lightning_ddp_guard.report.document import Report
from lightning_ddp_guard.run import flags

_EXIT_CODES = {"match": 0, "mismatch": 1, "inconclusive": 3}
_COULD_NOT_RUN = 2


Progress = Callable[[str], None]
_IN_A_CHECK = {
    "report_dir": "also write report.json and its page here",
    "fail_on": "the least severity that exits 1: warning (the default), error or never",
    "hang_timeout": "without progress, before a hang is diagnosed; by default 3",
    "on_hang": argparse.SUPPRESS,
}


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--world-size", "--world_size", type=int, metavar="N", help="the ranks that the real job will have"
    )
    flags.add(parser, _IN_A_CHECK)
    add_parity_arguments(parser)
    parser.description = "Run a GPU script as it is, cut short, on CPU ranks: the runtime rules, parity and a resume."
    parser.epilog = "Exit status: 0 clean, 1 a finding, 2 could not run, 3 nothing found but parity could not decide."


def add_parity_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or the script's own options would be taken for ours
    parser.usage = "%(prog)s [OPTIONS] SCRIPT [ARGS...]\n       %(prog)s [OPTIONS] -m MODULE [ARGS...]"
    parser.description = "Run a few steps on N ranks and in one process, and compare gradients and metrics."
    parser.epilog = "Exit status: 0 match, 1 mismatch, 2 could not run, 3 inconclusive."
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--ranks", type=int, default=ParityOptions.ranks, metavar="N", help=f"processes {default}")
    add("--steps", type=int, metavar="K", help=f"optimizer steps (default: {ParityOptions.steps})")
    add("--json", metavar="FILE", help="also write the report here")
    add("--accelerator", choices=ACCELERATORS, default="cpu", help=f"gpu: one GPU for each rank {default}")
    add("--timeout", type=float, default=ParityOptions.timeout, metavar="SECONDS", help=f"for all runs {default}")
    add("--accept-batchnorm", action="store_true", help="compare as if BatchNorm were synchronised")
    add("--keep-precision", action="store_true", help="keep 16-bit types, loss scaling and cudnn.benchmark")
    add("--ignore-metric", action="append", default=[], metavar="GLOB", help="leave out these logged keys")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]", help="the unchanged training script")


def _say(message: str) -> None:
    terminal.show(terminal.remark(message))


def _script_and_options(arguments: argparse.Namespace, threads: int) -> tuple[UserScript, ParityOptions]:
    words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        raise ValueError("name a script, or a module with -m.")
    if arguments.json and os.path.isdir(arguments.json):
        raise ValueError(f"--json needs a file, and {arguments.json!r} is a folder.")
    return UserScript(words[0], tuple(words[1:]), arguments.is_module), ParityOptions(
        ranks=arguments.ranks,
        steps=ParityOptions.steps if arguments.steps is None else arguments.steps,
        accelerator=arguments.accelerator,
        timeout=arguments.timeout,
        accept_batchnorm=arguments.accept_batchnorm,
        ignore_metrics=tuple(arguments.ignore_metric),
        threads=threads,
        keep_precision=arguments.keep_precision,
    )


def _signed(report: Report, script: UserScript, started: str) -> Report:
    report.sections |= run.new_sections(report.world_size, str(script.target)) | {
        "status": "finished",
        "started": started,
    }
    return report


def parity(arguments: argparse.Namespace) -> int:
    started = run.now()

    def compare(script: UserScript, options: ParityOptions, progress: Progress) -> int:
        from lightning_ddp_guard.preflight.verdict import check
        from lightning_ddp_guard.report import files

        outcome = check(script, options, progress)
        terminal.show(*outcome.texts(), file=sys.stdout)
        if arguments.json:
            files.write_json(_signed(outcome.report(), script, started), arguments.json)
        return _EXIT_CODES[outcome.verdict]

    return _run(arguments, compare)


def check(arguments: argparse.Namespace) -> int:
    started = run.now()
    try:
        _, given, reference = flags.parse(arguments)
        asked = CheckOptions(arguments.world_size, given, reference, may_shorten=arguments.steps is None)
    except ValueError as error:
        _say(f"could not run: {error}")
        return _COULD_NOT_RUN

    def ask(script: UserScript, options: ParityOptions, progress: Progress) -> int:
        from lightning_ddp_guard.preflight.questions import ask_all
        from lightning_ddp_guard.report import files, folder, html

        answers = ask_all(script, options, asked, progress)
        terminal.show(*answers.texts(), file=sys.stdout)
        report = _signed(answers.report(), script, started)
        if arguments.json:
            files.write_json(report, arguments.json)
        if answers.options.report_dir:
            folder.save(report, answers.options.report_dir, run.now(), html.render(report))
        return answers.exit_code()

    return _run(arguments, ask)


def _run(arguments: argparse.Namespace, act: Callable[[UserScript, ParityOptions, Progress], int]) -> int:
    start = time.monotonic()
    import torch  # here, so that the parser and --help need none

    try:
        script, options = _script_and_options(arguments, torch.get_num_threads())
    except (ValueError, CouldNotRun) as error:
        _say(f"could not run: {error}")
        return _COULD_NOT_RUN
    torch.set_num_threads(1)  # a thread pool started here would hang the forks
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return act(script, options, lambda message: _say(f"[{time.monotonic() - start:3.0f} s] {message}"))
    except (CouldNotRun, OSError, KeyboardInterrupt) as error:
        message = f"could not run: {str(error) or 'interrupted.'}"
        for url in (
            arguments.json,
            *(getattr(arguments, "report_dir", None) or ()),
            os.environ.get("DDP_GUARD_REPORT_DIR"),
        ):
            message = without_secrets(message, url or "")
        _say(message)
        return _COULD_NOT_RUN
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        torch.set_num_threads(options.threads)
