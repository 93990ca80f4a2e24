"""The samplers, batch samplers and datasets behind a loader, and what they say about shuffling."""

from collections.abc import Container
from typing import Any

from torch import Tensor, nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

from lightning_ddp_guard.compat import loaders
from lightning_ddp_guard.compat.namespaces import NAMESPACES

MAX_LINKS = 64
_SHUFFLING = {"randperm", "shuffle", "permutation"}
_SEEDING = {"manual_seed", "Random", "default_rng", "RandomState"}
_NOT_DATA = (nn.Module, Tensor, type, *(namespace.Trainer for namespace in NAMESPACES))


def links(loader: Any, datasets: bool = True) -> list[Any]:
    """Outermost first. Only attributes are read, so none of the user's code runs."""
    plain = isinstance(loader, DataLoader)
    roots = [loader.batch_sampler, loader.sampler, loader.dataset] if plain else [loader]
    found: dict[int, Any] = {}
    todo = [root for root in roots if root is not None]
    while todo and len(found) < MAX_LINKS:
        link = todo.pop(0)
        if id(link) in found or not (datasets or not plain or link is not loader.dataset):
            continue
        found[id(link)] = link
        for value in getattr(link, "__dict__", {}).values():
            children = (
                list(value.values())
                if type(value) is dict and len(value) <= 16
                else value
                if isinstance(value, list | tuple)
                else [value]
            )
            todo += [child for child in children[:16] if _is_link(child)]
    return list(found.values())


def _is_link(value: Any) -> bool:
    if isinstance(value, Sampler | Dataset | DataLoader):
        return True
    iterates = hasattr(type(value), "__iter__") and hasattr(value, "__dict__")
    return not isinstance(value, _NOT_DATA) and (iterates or hasattr(type(value), "set_epoch"))


def takes_epoch(link: Any) -> bool:
    return callable(getattr(type(link), "set_epoch", None) or getattr(link, "__dict__", {}).get("set_epoch"))


def epoch_of(link: Any) -> int | None:
    """The epoch that it was last told, where it keeps that under a telling name."""
    for name, value in getattr(link, "__dict__", {}).items():
        if name.strip("_") in ("epoch", "current_epoch", "cur_epoch", "epoch_idx"):
            value = getattr(value, "value", value)  # a multiprocessing.Value
            if isinstance(value, int) or (isinstance(value, Tensor) and value.numel() == 1):
                return int(value)
    return None


def shuffles(link: Any) -> bool | None:
    """Whether it is set to shuffle; None where it does not say."""
    attributes = getattr(link, "__dict__", {})
    if "_ex_iterable" in attributes:  # Hugging Face streams take an epoch whether they shuffle or not
        return any("shuffl" in type(part).__name__.lower() for part in links(link))
    for name in ("shuffle", "_shuffle", "shuffled"):
        if isinstance(attributes.get(name), bool):
            return bool(attributes[name])
    if isinstance(link, RandomSampler | SequentialSampler):
        return isinstance(link, RandomSampler)
    return True if takes_epoch(link) else None


def shuffler(loader: Any) -> Any:
    """The link that is meant to make each epoch's order differ, or None."""
    found = _shuffling_source(loader)
    return shuffling_dataset(loader) if found is None else found


def shuffling_dataset(loader: Any) -> Any:
    """A map-style dataset that permutes itself by epoch, behind a sampler that does not shuffle."""
    if loaders.is_stream(loader) or _shuffling_source(loader) is not None:
        return None
    datasets = (link for link in links(loader.dataset) if takes_epoch(link))
    return next((link for link in datasets if shuffles(link) and permutes(link)), None)


def _shuffling_source(loader: Any) -> Any:
    candidates = links(loader, datasets=loaders.is_stream(loader))
    # A link that only passes the epoch on says nothing, where one inside it says that it does not shuffle.
    outspoken = [link for link in candidates if shuffles(link) and _says_so(link)]
    if outspoken or any(
        shuffles(link) is False and _says_so(link) and not _is_default(link, loader) for link in candidates
    ):
        return outspoken[0] if outspoken else None
    return next((link for link in reversed(candidates) if shuffles(link)), None)


def _says_so(link: Any) -> bool:
    named = {"shuffle", "_shuffle", "shuffled", "_ex_iterable"} & set(getattr(link, "__dict__", ()))
    return bool(named) or isinstance(link, RandomSampler | SequentialSampler)


def _is_default(link: Any, loader: Any) -> bool:
    """A loader with a batch sampler of its own still makes a `SequentialSampler`, which it never uses."""
    return link is getattr(loader, "sampler", None) and loaders.sampler_of(loader) is not link


def shard_samplers(loader: Any, world_size: int) -> list[DistributedSampler[Any]]:
    return [
        link
        for link in links(loader, datasets=False)
        if loaders.is_stock_shard(link) and link.num_replicas == world_size
    ]


def repeats_on_purpose(loader: Any) -> bool:
    """Repeated augmentation sends one sample to several ranks."""
    counts = (
        vars(link).get(name)
        for link in links(loader, datasets=False)
        if hasattr(link, "__dict__")
        for name in ("num_repeats", "repetitions", "repeats")
    )
    return any(isinstance(count, int) and count > 1 for count in counts)


def draws_with_replacement(sampler: Any) -> bool:
    return bool(getattr(sampler, "replacement", False))


def shares_epoch(link: Any) -> bool:
    """Whether its epoch lies in shared memory, where persistent workers see it change."""
    held = (value for name, value in getattr(link, "__dict__", {}).items() if "epoch" in name)
    return any(isinstance(value, Tensor) or hasattr(value, "value") for value in held)


def epoch_counters(loader: Any) -> dict[int, int | None]:
    """The epoch that each link holds, by its place in the chain."""
    return {place: epoch_of(link) for place, link in enumerate(links(loader)) if takes_epoch(link)}


def _names_in_methods(link: Any, methods: Container[str] | None = None) -> set[str]:
    functions = (item for cls in type(link).__mro__[:-1] for item in vars(cls).items())
    chosen = (f for name, f in functions if (name != "__init__" if methods is None else name in methods))
    return {name for function in chosen for name in getattr(getattr(function, "__code__", None), "co_names", ())}


def permutes(link: Any) -> bool:
    """Whether its own code shuffles something after it is made."""
    return not type(link).__module__.startswith(("torch.", "datasets.")) and bool(_names_in_methods(link) & _SHUFFLING)


def uses_random_numbers(sampler: Any) -> bool:
    """Whether its `__iter__` draws without a generator of its own making."""
    if type(sampler).__iter__ is RandomSampler.__iter__:  # it seeds one from the global stream
        return True
    names = _names_in_methods(sampler, ["__iter__"])
    return bool(names & {*_SHUFFLING, "sample", "multinomial"}) and not names & _SEEDING
