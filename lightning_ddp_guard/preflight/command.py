"""`ddp-guard parity`."""

import argparse
import os
import signal
import sys
import time

from lightning_ddp_guard.preflight import rules  # noqa: F401  (registers them)
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun
from lightning_ddp_guard.preflight.launch.options import ACCELERATORS, ParityOptions, UserScript
from lightning_ddp_guard.report import files, terminal

_EXIT_CODES = {"match": 0, "mismatch": 1, "inconclusive": 3}
_COULD_NOT_RUN = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or the script's own options would be taken for ours
    parser.usage = "%(prog)s [OPTIONS] SCRIPT [ARGS...]\n       %(prog)s [OPTIONS] -m MODULE [ARGS...]"
    parser.description = "Run a few steps on N ranks and in one process, and compare gradients and metrics."
    parser.epilog = "Exit status: 0 match, 1 mismatch, 2 could not run, 3 inconclusive."
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--ranks", type=int, default=ParityOptions.ranks, metavar="N", help=f"processes {default}")
    add("--steps", type=int, default=ParityOptions.steps, metavar="K", help=f"optimizer steps {default}")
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
        steps=arguments.steps,
        accelerator=arguments.accelerator,
        timeout=arguments.timeout,
        accept_batchnorm=arguments.accept_batchnorm,
        ignore_metrics=tuple(arguments.ignore_metric),
        threads=threads,
        keep_precision=arguments.keep_precision,
    )


def run(arguments: argparse.Namespace) -> int:
    # Here, so that the parser and --help need no torch.
    import torch

    from lightning_ddp_guard.preflight.verdict import check

    try:
        script, options = _script_and_options(arguments, torch.get_num_threads())
    except (ValueError, CouldNotRun) as error:
        _say(f"could not run: {error}")
        return _COULD_NOT_RUN
    start = time.monotonic()
    torch.set_num_threads(1)  # a thread pool started here would hang the forks
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        outcome = check(script, options, lambda message: _say(f"[{time.monotonic() - start:3.0f} s] {message}"))
        terminal.show(*outcome.texts(), file=sys.stdout)
        if arguments.json:
            files.write_json(outcome.report(), arguments.json)
    except (CouldNotRun, OSError, KeyboardInterrupt) as error:
        _say(f"could not run: {str(error) or 'interrupted.'}")
        return _COULD_NOT_RUN
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        torch.set_num_threads(options.threads)
    return _EXIT_CODES[outcome.verdict]
