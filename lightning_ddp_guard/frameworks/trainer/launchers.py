"""How the Trainer's ranks were started, and how they relate."""

import signal
import uuid

import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from lightning_ddp_guard.core.topology import Topology
from lightning_ddp_guard.frameworks.trainer.namespaces import Trainer, classes
from lightning_ddp_guard.taps import process_group
from lightning_ddp_guard.taps.patches import private


def topology_of(trainer: Trainer) -> Topology:
    strategy = trainer.strategy
    shards = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas")
    if strategy.root_device.type == "xla" or isinstance(strategy, classes("strategies.XLAStrategy")):
        return Topology(why_no_peers="XLA's ranks share no torch.distributed store over which they could compare")
    # A process group that the Trainer does not use is not this job's.
    if not (process_group.is_initialized() and hasattr(strategy, "cluster_environment")):
        return Topology(data_shards=shards or 1)
    if reason := process_group.why_no_store():
        return Topology(why_no_peers=reason)
    size = dist.get_world_size()
    return Topology(dist.get_rank(), size, shards or size, _why_no_replicas(trainer))


def _why_no_replicas(trainer: Trainer) -> str:
    strategy = trainer.strategy
    plain = classes("strategies.DDPStrategy") + classes("strategies.DDPSpawnStrategy")
    if not isinstance(strategy, plain) or isinstance(strategy, classes("strategies.DeepSpeedStrategy")):
        return f"ranks are not full replicas under {type(strategy).__name__}"
    if any(getattr(strategy, "_ddp_kwargs", {}).get(name) for name in ("process_group", "device_mesh")):
        return "ranks are not full replicas when DDP runs on a group of its own"
    return ""


def runs_in_child(trainer: Trainer) -> bool:
    """Whether the ranks were spawned or forked, so that `on_exception` runs in the parent alone."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def trainer_mark(trainer: Trainer) -> str:
    """The same in every stage of one Trainer: its `state` is what comes back from spawned or forked ranks."""
    return str(vars(trainer.state).setdefault("ddp_guard_mark", uuid.uuid4().hex[:12]))


def is_child_failure(error: BaseException) -> bool:
    return isinstance(error, ProcessRaisedException | ProcessExitedException)


def kill_launched_ranks(trainer: Trainer) -> None:
    if not runs_in_child(trainer) and getattr(trainer.strategy.launcher, "procs", None):
        private(trainer, "strategy.launcher.kill")(getattr(signal, "SIGKILL", signal.SIGTERM))
