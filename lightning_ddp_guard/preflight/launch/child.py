"""One process of a run. It runs the script as far as its role needs, reports, and waits to be ended."""

import ctypes
import faulthandler
import functools
import gc
import inspect
import os
import platform
import runpy
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NoReturn, Protocol

import torch

from lightning_ddp_guard.core import config
from lightning_ddp_guard.frameworks.loop import on_cpu
from lightning_ddp_guard.frameworks.trainer import parity as internals
from lightning_ddp_guard.frameworks.trainer.namespaces import NAMESPACES, Trainer
from lightning_ddp_guard.preflight.launch import process_group
from lightning_ddp_guard.preflight.launch.comparing import Comparing
from lightning_ddp_guard.preflight.launch.explaining import failure_from
from lightning_ddp_guard.preflight.launch.laptop import devices, meshes, trackers
from lightning_ddp_guard.preflight.launch.laptop.cuda import Cuda
from lightning_ddp_guard.preflight.launch.laptop.files import Overlay
from lightning_ddp_guard.preflight.launch.laptop.world import World
from lightning_ddp_guard.preflight.launch.options import UserScript
from lightning_ddp_guard.preflight.launch.precision import FullPrecision
from lightning_ddp_guard.preflight.launch.rehearsing import Rehearsing
from lightning_ddp_guard.preflight.launch.trainer import convert_batchnorm_on_setup, trainer_arguments
from lightning_ddp_guard.preflight.record import randomness
from lightning_ddp_guard.preflight.record.failure import Failure
from lightning_ddp_guard.preflight.record.records import ProcessSpec, Seat
from lightning_ddp_guard.preflight.record.rehearsals import RehearsalSpec, Rehearsed
from lightning_ddp_guard.preflight.record.store import pack

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LAUNCHER_VARIABLES = (
    *("SLURM_", "TORCHELASTIC_", "LSB_", "OMPI_", "PMI_", "MASTER_", "ACCELERATE_", "DDP_GUARD_RUN_"),
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
)


class Role(Protocol):
    """It follows a plain loop, until it hears of a Trainer."""

    def trainer_is_made(self, trainer: Trainer, asked: dict[str, object]) -> None: ...
    def fit_begins(self, trainer: Trainer, arguments: dict[str, object]) -> None: ...
    def fails(self, failure: Failure) -> NoReturn: ...
    def finish(self) -> NoReturn: ...


def main(script: UserScript, spec: ProcessSpec | RehearsalSpec, parent: int) -> NoReturn:
    os.setsid()  # so that the loader's workers can be ended with this process
    gc.freeze()  # a full collection would copy every page of the parent
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    precision, report = FullPrecision(), functools.partial(_report, spec, os.getpid())
    role: Role | None = None

    def fail(error: BaseException) -> NoReturn:
        (report if role is None else role.fails)(failure_from(error, spec, precision.changed_dtypes_or_scaling))

    try:
        _redirect_output(spec)
        world = _fit_the_machine(script, spec, precision)
        role = (
            Rehearsing(spec, world, report)
            if isinstance(spec, RehearsalSpec)
            else Comparing(spec, precision.switched_off, report)
        )
        for namespace in NAMESPACES:
            _patch_trainer(namespace, spec, precision, world, role, fail)
        try:
            _run(script)
        except SystemExit as leaving:
            if leaving.code:
                raise
        role.finish()
    except BaseException as error:
        fail(error)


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


def _fit_the_machine(script: UserScript, spec: ProcessSpec | RehearsalSpec, precision: FullPrecision) -> World:
    _set_environment(spec, guarded=isinstance(spec, RehearsalSpec))
    torch.set_num_threads(spec.threads)
    _keep_freed_memory()
    randomness.seed(spec.rank)  # unseeded ranks differ, as real ones do, and all runs are alike
    cuda = Cuda(spec.rank, spec.world_size, str(script.target).partition(".")[0] if script.is_module else "")
    world = World(spec, lambda: cuda.was_counted)
    cuda.install(stands_in=spec.accelerator == "cpu")
    if spec.accelerator == "cpu":
        devices.install()
    if not spec.keep_precision:
        precision.patch_torch()
    world.install()
    process_group.prepare(spec, world, is_a_replay=isinstance(spec, ProcessSpec) and spec.run.with_process_group)
    meshes.install(spec, world, isinstance(spec, ProcessSpec), precision.note_16_bit_tensors)
    if isinstance(spec, ProcessSpec) and any(len(record.peers) > 1 for record in spec.run.recorded):
        vars(runpy)["compile"] = functools.partial(compile, optimize=1)  # it may assert that there are enough ranks
    on_cpu.when_imported(spec.world_size, spec.accelerator, world)
    trackers.switch_off()
    Overlay(spec.folder / "files", writable=[spec.folder.parent]).install()
    return world


def _keep_freed_memory() -> None:
    """glibc maps each large tensor anew, and a CNN then spends a quarter of its step on page faults."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)


def _set_environment(seat: Seat, guarded: bool) -> None:
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    os.environ[config.FOLDER_VARIABLE] = os.getcwd()
    tempfile.tempdir = scratch = str(seat.folder)
    os.environ.update(DDP_GUARD="1" if guarded else "0", TORCHDYNAMO_DISABLE="1", PYTHONDONTWRITEBYTECODE="1")
    os.environ.update(TMPDIR=scratch, TORCHINDUCTOR_CACHE_DIR=scratch)
    sys.dont_write_bytecode = True
    if seat.accelerator == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if seat.has_group:
        rank, size = str(seat.rank), str(seat.world_size)
        os.environ.update(RANK=rank, LOCAL_RANK=rank, NODE_RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    internals.set_rank_of_process(seat.rank)


def _patch_trainer(
    namespace: ModuleType,
    seat: Seat,
    precision: FullPrecision,
    world: World,
    role: Role,
    fail: Callable[[BaseException], NoReturn],
) -> None:
    initialise, fit = namespace.Trainer.__init__, namespace.Trainer.fit
    made: set[int] = set()

    @functools.wraps(initialise)  # LightningCLI reads both signatures
    def initialise_for_this_run(trainer: Trainer, *args: object, **asked: object) -> None:
        made.add(id(trainer))
        world.declare(asked.get("devices") or asked.get("gpus"), asked.get("num_nodes", 1))
        arguments = trainer_arguments(namespace, asked, seat, world)
        if seat.keep_precision:
            initialise(trainer, *args, **arguments)
        else:
            initialise(trainer, *args, **precision.trainer_arguments(arguments))
            precision.patch_trainer(namespace, trainer, asked.get("precision"))
        role.trainer_is_made(trainer, asked)
        convert_batchnorm_on_setup(namespace, trainer, asked, seat)

    @functools.wraps(fit)
    def fit_and_report(*args: object, **kwargs: object) -> NoReturn:
        bound = inspect.signature(fit).bind(*args, **kwargs)
        try:
            if id(trainer := bound.arguments["self"]) not in made:
                raise RuntimeError("This Trainer was made before the check began. Make it in the job.")
            role.fit_begins(trainer, bound.arguments)
            fit(*bound.args, **bound.kwargs)
        except BaseException as error:  # reported here, so that the script's own handlers do not run
            fail(error)
        role.finish()

    namespace.Trainer.__init__, namespace.Trainer.fit = initialise_for_this_run, fit_and_report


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


_reporting = threading.Lock()


def _report(seat: Seat, own_process: int, result: object) -> NoReturn:
    """Never returns, so the script's clean-up does not run. An exit would break the other ranks' collectives."""
    if os.getpid() != own_process:  # the script has forked
        os._exit(1)
    with _reporting:
        seat.file("draft").write_bytes(pack(result))
        seat.file("draft").replace(seat.file("result"))
        if isinstance(result, Rehearsed) and not (result.hung or result.continuation or result.failure):
            os._exit(0)  # a rank that still waits for this one learns of it, as in the real job
        while True:
            time.sleep(60)
