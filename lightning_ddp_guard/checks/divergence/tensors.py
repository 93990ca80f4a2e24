"""The tensors that ought to be the same on every rank, by name."""

from collections.abc import Container, Iterable, Iterator, Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_ddp_guard.checks.divergence.judges.routes import Origin
from lightning_ddp_guard.core.job import Job
from lightning_ddp_guard.taps import ddp, meshes
from lightning_ddp_guard.taps.tap import Taps


class Inventory:
    """Make it before DDP wraps the model, to know what its reducer holds."""

    def __init__(self, job: Job, taps: Taps) -> None:
        self._job = job
        self._stepped: dict[str, Tensor] = {}  # of callbacks' modules
        self._names: dict[int, str] | None = None
        self._note_wrapping()
        ddp.after_wrapping(taps, job.model, self._note_wrapping)  # a precision plugin may replace parameters first

    def _note_wrapping(self) -> None:
        self._at_wrap = {id(p): (p, p.requires_grad) for p in self._job.model.parameters()}

    def origin(self, tensor: Tensor) -> Origin:
        """`reducer`, or why the tensor is outside it: `frozen` at the wrap, or `foreign` to the model."""
        known = self._at_wrap.get(id(tensor))
        return "foreign" if known is None else "reducer" if known[1] else "frozen"

    def origins(self, tensors: Iterable[Tensor]) -> list[Origin]:
        """On a mesh, `fully_shard` is the reducer, and none is needed where no ranks split the data."""
        topology = self._job.topology
        if not (topology.is_sharded or (topology.is_unsynced and self._job.has_trainer)):
            return list(map(self.origin, tensors))
        managed = meshes.managed_ids(self._job.model)
        inside: Origin = "part of the mesh" if topology.is_unsynced else "reducer"
        return [inside if id(tensor) in managed or len(topology.data) == 1 else "unsharded" for tensor in tensors]

    def _parameters(self) -> dict[str, Tensor]:
        model = self._job.model
        return meshes.named_parameters(model) if self._job.topology.is_sharded else dict(model.named_parameters())

    def ignored(self) -> set[int]:
        if self._job.topology.is_sharded:
            return set(meshes.ignored_ids(self._job.model))
        names = ddp.ignored_names(self._job.model)
        return {id(p) for n, p in self._job.model.named_parameters() if n in names} if names else set()

    def named(self) -> dict[str, Tensor]:
        """The model's parameters, other tensors of its optimizers, and what callbacks were seen to train."""
        return self.in_use(None)

    def in_use(self, trained: Container[str] | None) -> dict[str, Tensor]:
        """Without those outside the model that were never `trained`, which may be what it has replaced."""
        found = self._parameters()
        known = set(map(id, found.values()))
        if strays := list(_places(self._job.optimizers, but=known)):
            names = {id(tensor): name for name, tensor in (*self._attributes(), *self._of_helpers())}
            named = {names.get(id(tensor), place): tensor for place, tensor in strays}
            found |= {name: tensor for name, tensor in named.items() if trained is None or name in trained}
        ignored = self.ignored()
        return {name: tensor for name, tensor in (found | self._stepped).items() if id(tensor) not in ignored}

    def forget_names(self) -> None:
        """`stepped_by` looks them up once, however many optimizers step."""
        self._names = None

    def stepped_by(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """The named tensors of any optimizer. Others, such as an attack's perturbation, are local by design."""
        if self._names is None:
            self._names = {id(tensor): name for name, tensor in self.named().items()}
        held = {id(tensor): tensor for tensor in held_by(optimizer)}
        if not held.keys() <= self._names.keys():
            found = {name: t for name, t in self._of_helpers() if id(t) in held and id(t) not in self._names}
            self._stepped |= found
            self._names |= {id(tensor): name for name, tensor in found.items()}
        return {self._names[key]: tensor for key, tensor in held.items() if key in self._names}

    def _attributes(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self._job.model.named_modules():
            for name, value in vars(module).items():
                if isinstance(value, Tensor):
                    yield f"{prefix}.{name}".lstrip("."), value

    def _of_helpers(self) -> Iterator[tuple[str, Tensor]]:
        for helper in self._job.helpers:
            for name, value in vars(helper).items():
                prefix = f"{type(helper).__name__}.{name}"
                if isinstance(value, nn.Parameter):
                    yield prefix, value
                elif isinstance(value, nn.Module) and not isinstance(value, DistributedDataParallel):
                    yield from ((n, p) for n, p in value.named_parameters(prefix) if id(p) not in self._at_wrap)


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _places(optimizers: Sequence[Optimizer], but: set[int]) -> Iterator[tuple[str, Tensor]]:
    for number, optimizer in enumerate(optimizers):
        for index, group in enumerate(optimizer.param_groups):
            for position, tensor in enumerate(group["params"]):
                if id(tensor) not in but:
                    yield f"optimizer {number}, group {index}, tensor {position}", tensor
