"""The models that a loop trains: those that DDP wraps or, without any, those whose parameters an optimizer holds."""

import weakref
from collections.abc import Collection, Iterable, Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.core.job import Backward
from lightning_ddp_guard.taps import ddp, meshes
from lightning_ddp_guard.taps.census import Census


class Wrapped:
    """One wrapper. It keeps neither that nor its model alive."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = weakref.ref(wrapper)
        self.parameter_ids = set(map(id, wrapper.module.parameters()))
        self.latest_pass: Backward = "around the wrapper"  # since its parameters were last stepped


def as_one(models: Sequence[nn.Module]) -> nn.Module:
    """Where there are several, the names of their tensors begin with the model's class."""
    if len(models) == 1:
        return models[0]
    together, named = nn.Module(), by_class_name(models)
    together._modules.update(named)
    ignored = [f"{prefix}.{name}" for prefix, model in named.items() for name in ddp.ignored_names(model)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(together, ignored)
    return together


def by_class_name(models: Iterable[nn.Module]) -> dict[str, nn.Module]:
    named: dict[str, nn.Module] = {}
    for model in models:
        name = type(model._modules.get("_orig_mod", model)).__name__
        named[f"{name}_{len(named) + 1}" if name in named else name] = model
    return named


def without_wrappers(module: nn.Module) -> nn.Module:
    """Those of DDP, Fabric and `torch.compile`."""
    wraps = isinstance(module, DistributedDataParallel | nn.DataParallel)
    names = ("module",) if wraps else ("_forward_module", "_orig_mod")
    inner = next((found for name in names if (found := module._modules.get(name)) is not None), None)
    return module if inner is None else without_wrappers(inner)


def outermost_modules(census: Census) -> list[nn.Module]:
    modules = [module for module in census.all(nn.Module) if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def owners_of(tensors: Collection[Tensor], census: Census) -> list[nn.Module]:
    """As few modules as hold these parameters, in the order of the parameters."""
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    held = [(module, {id(p) for p in module.parameters()} & places.keys()) for module in outermost_modules(census)]
    owners, covered = {}, set[int]()
    for module, own in sorted(held, key=lambda entry: -len(entry[1])):
        if own - covered:
            owners[min(map(places.__getitem__, own - covered))] = module
            covered |= own
    return [owners[place] for place in sorted(owners)]


def trained_by(tensors: Collection[Tensor], census: Census) -> list[nn.Module]:
    """An optimizer's owners, and every sharded model that can be trained: sharding may have replaced its tensors."""
    trainable = (m for m in outermost_modules(census) if any(tensor.requires_grad for tensor in m.parameters()))
    found = {id(model): model for model in (*owners_of(tensors, census), *filter(meshes.is_sharded, trainable))}
    return [model._modules.get("_forward_module") or model for model in found.values()]


class unwrapped:
    """Holds the modules that are trained beside the wrapped ones. Their tensors' names begin with this class's."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        vars(self).update(by_class_name(modules))
