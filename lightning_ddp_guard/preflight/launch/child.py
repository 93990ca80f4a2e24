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
from types import ModuleType
from typing import NoReturn

import torch

from lightning_ddp_guard.frameworks.trainer import parity as internals
from lightning_ddp_guard.frameworks.trainer.namespaces import NAMESPACES, Trainer
from lightning_ddp_guard.preflight.launch import process_group
from lightning_ddp_guard.preflight.launch.failures import Failure
from lightning_ddp_guard.preflight.launch.options import UserScript
from lightning_ddp_guard.preflight.launch.precision import FullPrecision
from lightning_ddp_guard.preflight.launch.trainer import (
    DropSideEffects,
    asks_for_sync_batchnorm,
    prepare_model_on_setup,
    trainer_arguments,
)
from lightning_ddp_guard.preflight.record import randomness
from lightning_ddp_guard.preflight.record.recorder import RankRecorder
from lightning_ddp_guard.preflight.record.records import NotComparable, ProcessRecord, ProcessSpec
from lightning_ddp_guard.preflight.record.replayer import OneProcessReplayer
from lightning_ddp_guard.preflight.record.store import pack

_LAUNCHER_VARIABLES = (
    *("SLURM_", "TORCHELASTIC_", "LSB_", "OMPI_", "PMI_", "MASTER_", "DDP_GUARD"),
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
)


def main(script: UserScript, spec: ProcessSpec, parent: int) -> NoReturn:
    os.setsid()  # so that the loader's workers can be ended with this process
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    precision = FullPrecision()
    try:
        _redirect_output(spec)
        _set_environment(spec)
        torch.set_num_threads(spec.threads)
        randomness.seed(spec.rank)  # unseeded ranks differ, as real ones do, and all runs are alike
        randomness.switch_off_dropout_functions()
        process_group.prepare(spec)
        if not spec.run.keep_precision:
            precision.patch_torch()
        for namespace in NAMESPACES:
            _patch_trainer(namespace, spec, precision)
        _run(script)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            _report(spec, _failure(error, precision))
    _report(spec, Failure("ended without calling Trainer.fit, so there is nothing to compare"))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def _redirect_output(spec: ProcessSpec) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(spec.file("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1, errors="backslashreplace")
    faulthandler.register(signal.SIGUSR1, os.open(spec.file("stack"), os.O_WRONLY | os.O_CREAT))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _set_environment(spec: ProcessSpec) -> None:
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    os.environ.update(DDP_GUARD="0", TORCHDYNAMO_DISABLE="1", WANDB_MODE="disabled", PYTHONDONTWRITEBYTECODE="1")
    sys.dont_write_bytecode = True
    if spec.accelerator == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if spec.world_size > 1 or spec.run.with_process_group:
        rank, size = str(spec.rank), str(spec.world_size)
        os.environ.update(RANK=rank, LOCAL_RANK=rank, NODE_RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    internals.set_rank_of_process(spec.rank)


def _patch_trainer(namespace: ModuleType, spec: ProcessSpec, precision: FullPrecision) -> None:
    initialise, fit = namespace.Trainer.__init__, namespace.Trainer.fit
    records: dict[int, ProcessRecord] = {}

    @functools.wraps(initialise)  # LightningCLI reads both signatures
    def initialise_for_parity(trainer: Trainer, *args: object, **asked: object) -> None:
        record = records[id(trainer)] = ProcessRecord(switched_off=precision.switched_off)
        arguments = trainer_arguments(namespace, asked, spec, record)
        if spec.run.keep_precision:
            initialise(trainer, *args, **arguments)
        else:
            initialise(trainer, *args, **precision.trainer_arguments(arguments))
            precision.patch_trainer(namespace, trainer, asked.get("precision"))
        prepare_model_on_setup(trainer, asks_for_sync_batchnorm(namespace, asked), spec, record)

    @functools.wraps(fit)
    def fit_and_report(trainer: Trainer, *args: object, **kwargs: object) -> NoReturn:
        if id(trainer) not in records:
            _report(spec, Failure("uses a Trainer that was made before the check began. Make it in the job"))
        kind = OneProcessReplayer if spec.run.recorded else RankRecorder
        callback = kind(spec, records[id(trainer)], functools.partial(_report, spec))
        try:
            callback.attach(trainer)
            DropSideEffects().attach(trainer)
            fit(trainer, *args, **kwargs)
        except BaseException as error:  # reported here, so that the script's own handlers do not run
            _report(spec, _failure(error, precision))
        callback.finish()

    namespace.Trainer.__init__, namespace.Trainer.fit = initialise_for_parity, fit_and_report


def _run(script: UserScript) -> None:
    if callable(script.target):
        sys.argv = sys.argv[:1]
        script.target(*script.arguments)
        return
    sys.argv = [script.target, *script.arguments]
    if script.is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(script.target, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(script.target).resolve().parent))
        runpy.run_path(os.path.abspath(script.target), run_name="__main__")


def _failure(error: BaseException, precision: FullPrecision) -> Failure:
    if isinstance(error, NotComparable):
        return Failure(str(error), not_comparable=True)
    if isinstance(error, SystemExit):
        message = "" if isinstance(error.code, int) else str(error.code)
        return Failure(f"exited with status {1 if message else error.code}", message)
    shown = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parents[1])
    shown.stack[:] = [f for f in shown.stack if not f.filename.startswith(ours) and "runpy" not in f.filename]
    place = f" at {Path(shown.stack[-1].filename).name}:{shown.stack[-1].lineno}" if shown.stack else ""
    summary = f"raised {type(error).__name__}{place}"
    return Failure(summary, "".join(shown.format()), precision_was_changed=precision.changed_dtypes_or_scaling)


def _report(spec: ProcessSpec, result: ProcessRecord | Failure) -> NoReturn:
    """Never returns: an exit would break the other ranks' collectives, and run the script's clean-up."""
    spec.file("draft").write_bytes(pack(result))
    spec.file("draft").replace(spec.file("result"))
    while True:
        time.sleep(60)
