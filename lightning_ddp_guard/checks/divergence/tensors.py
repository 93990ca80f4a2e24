"""The tensors that ought to be the same on every rank, by name."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.compat import ddp


class Inventory:
    """Made before DDP wraps the model, to know what its reducer holds."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._at_wrap = {id(p): (p, p.requires_grad) for p in self._module.parameters()}
        self._stepped: dict[str, Tensor] = {}  # of callbacks' modules

    def origin(self, tensor: Tensor) -> str:
        """`reducer`, or why the tensor is outside it: `frozen` at the wrap, or `foreign` to the model."""
        known = self._at_wrap.get(id(tensor))
        return "foreign" if known is None else "reducer" if known[1] else "frozen"

    def ignored(self) -> set[int]:
        names = ddp.ignored_names(self._module)
        return {id(p) for n, p in self._module.named_parameters() if n in names} if names else set()

    def named(self) -> dict[str, Tensor]:
        """The model's parameters, other tensors of its optimizers, and what callbacks were seen to train."""
        found: dict[str, Tensor] = dict(self._module.named_parameters())
        known = {id(tensor) for tensor in found.values()}
        if strays := [(place, t) for place, t in optimized(self._trainer.optimizers) if id(t) not in known]:
            names = {id(tensor): name for name, tensor in (*self._attributes(), *self._of_callbacks())}
            found |= {names.get(id(tensor), place): tensor for place, tensor in strays}
        ignored = self.ignored()
        return {name: tensor for name, tensor in (found | self._stepped).items() if id(tensor) not in ignored}

    def stepped_by(self, optimizer: Any) -> dict[str, Tensor]:
        """The named tensors of any optimizer. Others, such as an attack's perturbation, are local by design."""
        held = {id(tensor) for _, tensor in optimized([optimizer])}
        named = self.named()
        if held - {id(tensor) for tensor in named.values()}:
            self._stepped |= {name: tensor for name, tensor in self._of_callbacks() if id(tensor) in held}
        return {name: tensor for name, tensor in (named | self._stepped).items() if id(tensor) in held}

    def _attributes(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self._module.named_modules():
            for name, value in vars(module).items():
                if isinstance(value, Tensor):
                    yield f"{prefix}.{name}".lstrip("."), value

    def _of_callbacks(self) -> Iterator[tuple[str, Tensor]]:
        for callback in self._trainer.callbacks:
            for name, value in vars(callback).items():
                prefix = f"{type(callback).__name__}.{name}"
                if isinstance(value, nn.Parameter):
                    yield prefix, value
                elif isinstance(value, nn.Module) and not isinstance(value, DistributedDataParallel):
                    yield from ((n, p) for n, p in value.named_parameters(prefix) if id(p) not in self._at_wrap)


def optimized(optimizers: list[Any]) -> Iterator[tuple[str, Tensor]]:
    for number, optimizer in enumerate(optimizers):
        for index, group in enumerate(optimizer.param_groups):
            for position, tensor in enumerate(group["params"]):
                yield f"optimizer {number}, group {index}, tensor {position}", tensor


def _plain(value: Any) -> str | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    numbers = value if isinstance(value, tuple | list) else [value]
    return repr(value) if all(isinstance(number, int | float) for number in numbers) else None


def optimizer_settings(trainer: Any, ignored: set[int]) -> dict[str, str | None]:
    settings: dict[str, str | None] = {}
    for number, optimizer in enumerate(trainer.optimizers):
        for index, group in enumerate(optimizer.param_groups):
            if ignored.isdisjoint(map(id, group["params"])):
                prefix = f"optimizer {number}, group {index}"
                settings |= {f"{prefix}: {k}": _plain(v) for k, v in group.items() if k != "params"}
                first = optimizer.state.get(group["params"][0]) if group["params"] else None
                settings[f"{prefix}: steps"] = _plain(first.get("step")) if isinstance(first, dict) else None
    for number, config in enumerate(trainer.lr_scheduler_configs):
        settings[f"scheduler {number}: steps"] = _plain(getattr(config.scheduler, "last_epoch", None))
    return settings if ignored else settings | {"global_step": repr(trainer.global_step)}


def optimizer_state(trainer: Any, tensor: Tensor) -> list[Tensor]:
    states = (optimizer.state.get(tensor) for optimizer in trainer.optimizers)
    return [v for state in states if isinstance(state, dict) for v in state.values() if isinstance(v, Tensor)]
