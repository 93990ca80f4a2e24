"""One process of a run. It runs the script up to the end of the steps, reports, and waits to be ended."""

import faulthandler
import functools
import os
import runpy
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch

from lightning_ddp_guard.compat import parity as compat
from lightning_ddp_guard.compat.namespaces import NAMESPACES
from lightning_ddp_guard.parity import backend, randomness, takeover
from lightning_ddp_guard.parity.recorder import Recorder
from lightning_ddp_guard.parity.records import Failure, Job, NotComparable, Seat, Trace
from lightning_ddp_guard.parity.replayer import Replayer
from lightning_ddp_guard.parity.store import pack

_LAUNCHER_VARIABLES = (
    *("SLURM_", "TORCHELASTIC_", "LSB_", "OMPI_", "PMI_", "MASTER_", "DDP_GUARD"),
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
)


def main(job: Job, seat: Seat, parent: int) -> NoReturn:
    os.setsid()  # so that the loader's workers can be ended with this process
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    try:
        _redirect_output(seat)
        _set_environment(seat)
        torch.set_num_threads(max(1, seat.settings.threads // seat.world_size))
        randomness.seed(seat.rank)  # unseeded ranks differ, as real ones do, and all runs are alike
        randomness.switch_off_dropout_functions()
        backend.prepare(seat)
        for namespace in NAMESPACES:
            _take_over(namespace, seat)
        _run(job)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            _report(seat, _failure(error))
    _report(seat, Failure("ended without calling Trainer.fit, so there is nothing to compare"))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def _redirect_output(seat: Seat) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(seat.file("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1, errors="backslashreplace")
    faulthandler.register(signal.SIGUSR1, os.open(seat.file("stack"), os.O_WRONLY | os.O_CREAT))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _set_environment(seat: Seat) -> None:
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    os.environ.update(DDP_GUARD="0", TORCHDYNAMO_DISABLE="1", WANDB_MODE="disabled", PYTHONDONTWRITEBYTECODE="1")
    sys.dont_write_bytecode = True
    if seat.settings.accelerator == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if seat.world_size > 1 or seat.plan.group_of_one:
        rank, size = str(seat.rank), str(seat.world_size)
        os.environ.update(RANK=rank, LOCAL_RANK=rank, NODE_RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    compat.set_rank_of_process(seat.rank)


def _take_over(namespace: Any, seat: Seat) -> None:
    initialise, fit = namespace.Trainer.__init__, namespace.Trainer.fit
    traces: dict[int, Trace] = {}

    @functools.wraps(initialise)  # LightningCLI reads both signatures
    def initialise_for_parity(trainer: Any, *args: Any, **asked: Any) -> None:
        trace = traces[id(trainer)] = Trace()
        initialise(trainer, *args, **takeover.trainer_arguments(namespace, asked, seat, trace))
        takeover.prepare_model_on_setup(trainer, takeover.asks_for_sync_batchnorm(namespace, asked), seat, trace)

    @functools.wraps(fit)
    def fit_and_report(trainer: Any, *args: Any, **kwargs: Any) -> NoReturn:
        if id(trainer) not in traces:
            _report(seat, Failure("uses a Trainer that was made before the check began. Make it in the job"))
        kind = Replayer if seat.plan.recorded else Recorder
        observer = kind(seat, traces[id(trainer)], functools.partial(_report, seat))
        try:
            observer.attach(trainer)
            fit(trainer, *args, **kwargs)
        except BaseException as error:  # reported here, so that the script's own handlers do not run
            _report(seat, _failure(error))
        observer.finish()

    namespace.Trainer.__init__, namespace.Trainer.fit = initialise_for_parity, fit_and_report


def _run(job: Job) -> None:
    if callable(job.target):
        sys.argv = sys.argv[:1]
        job.target(*job.arguments)
        return
    sys.argv = [job.target, *job.arguments]
    if job.is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(job.target, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(job.target).resolve().parent))
        runpy.run_path(os.path.abspath(job.target), run_name="__main__")


def _failure(error: BaseException) -> Failure:
    if isinstance(error, NotComparable):
        return Failure(str(error), not_comparable=True)
    if isinstance(error, SystemExit):
        message = "" if isinstance(error.code, int) else str(error.code)
        return Failure(f"exited with status {1 if message else error.code}", message)
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if frame.filename != __file__ and "runpy" not in frame.filename]
    place = f" at {Path(shown.stack[-1].filename).name}:{shown.stack[-1].lineno}" if shown.stack else ""
    return Failure(f"raised {type(error).__name__}{place}", "".join(shown.format()))


def _report(seat: Seat, result: Trace | Failure) -> NoReturn:
    """Never returns: an exit would break the other ranks' collectives, and run the script's clean-up."""
    seat.file("draft").write_bytes(pack(result))
    seat.file("draft").replace(seat.file("result"))
    while True:
        time.sleep(60)
