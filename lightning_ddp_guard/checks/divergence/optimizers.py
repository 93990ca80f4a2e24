"""What a job's optimizers are set to, and the state that they keep."""

from torch import Tensor

from lightning_ddp_guard.core.job import Job

_NUMBERS = {int, float, bool}


def _plain(value: object) -> str | None:
    if value is None or type(value) in _NUMBERS:
        return None if value is None else repr(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    numbers = value if isinstance(value, tuple | list) else [value]
    return repr(value) if all(isinstance(number, int | float) for number in numbers) else None


def settings(job: Job, ignored: set[int]) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for number, optimizer in enumerate(job.optimizers):
        for index, group in enumerate(optimizer.param_groups):
            if ignored.isdisjoint(map(id, group["params"])):
                prefix = f"optimizer {number}, group {index}"
                found |= {f"{prefix}: {key}": _plain(value) for key, value in group.items() if key != "params"}
                first = optimizer.state.get(group["params"][0]) if group["params"] else None
                found[f"{prefix}: steps"] = _plain(first.get("step")) if isinstance(first, dict) else None
    for number, scheduled in enumerate(job.schedulers):
        found[f"scheduler {number}: steps"] = _plain(getattr(scheduled.scheduler, "last_epoch", None))
    return found if ignored else found | {"global_step": repr(job.step)}


def state_of(job: Job, tensor: Tensor) -> list[Tensor]:
    states = (optimizer.state.get(tensor) for optimizer in job.optimizers)
    return [v for state in states if isinstance(state, dict) for v in state.values() if isinstance(v, Tensor)]
