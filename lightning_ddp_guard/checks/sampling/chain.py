"""The samplers, batch samplers and datasets behind a loader, and what they say about shuffling."""

from collections.abc import Container, Iterator, Mapping
from typing import cast

from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, Sampler, SequentialSampler

from lightning_ddp_guard.taps import loaders
from lightning_ddp_guard.taps.loaders import Loader, Shard

MAX_LINKS = 64
MAX_CHILDREN = 16  # of one attribute
_SHUFFLING = {"randperm", "shuffle", "permutation"}
_SEEDING = {"manual_seed", "Random", "default_rng", "RandomState"}

Counters = dict[int, int | None]  # the epoch that each link holds, by its place in the chain


def attributes_of(link: object) -> Mapping[str, object]:
    return getattr(link, "__dict__", {})


def links(loader: object, datasets: bool = True) -> list[object]:
    """Outermost first. Only attributes are read, so none of the user's code runs."""
    todo, found = _roots(loader), dict[int, object]()
    left_out = loader.dataset if isinstance(loader, DataLoader) and not datasets else None
    while todo and len(found) < MAX_LINKS:
        link = todo.pop(0)
        if link is not None and link is not left_out and id(link) not in found:
            found[id(link)] = link
            todo += filter(_is_link, _children(link))
    return list(found.values())


def _roots(loader: object) -> list[object]:
    if not isinstance(loader, DataLoader):
        return [loader]
    inner = _children(loader) if loaders.has_own_iteration(loader) else ()
    return [c for c in inner if isinstance(c, DataLoader)] or [loader.batch_sampler, loader.sampler, loader.dataset]


def _children(link: object) -> Iterator[object]:
    for value in attributes_of(link).values():
        if type(value) is dict and len(value) <= MAX_CHILDREN:
            yield from value.values()
        elif type(value) in (list, tuple):
            yield from cast(list[object], value)[:MAX_CHILDREN]
        else:
            yield value


def _is_link(value: object) -> bool:
    if isinstance(value, Sampler | Dataset | DataLoader):
        return True
    iterates = hasattr(type(value), "__iter__") and hasattr(value, "__dict__")
    return not isinstance(value, nn.Module | Tensor | type) and (iterates or hasattr(type(value), "set_epoch"))


def takes_epoch(link: object) -> bool:
    return callable(getattr(type(link), "set_epoch", None) or attributes_of(link).get("set_epoch"))


def epoch_of(link: object) -> int | None:
    """The epoch that it was last told, where it keeps that under a telling name."""
    for name, value in attributes_of(link).items():
        if name.strip("_") in ("epoch", "current_epoch", "cur_epoch", "epoch_idx"):
            value = getattr(value, "value", value)  # a multiprocessing.Value
            if isinstance(value, int) or (isinstance(value, Tensor) and value.numel() == 1):
                return int(value)
    return None


def shuffles(link: object) -> bool | None:
    """Whether it is set to shuffle; None where it does not say."""
    attributes = attributes_of(link)
    if "_ex_iterable" in attributes:  # Hugging Face streams take an epoch whether they shuffle or not
        return any("shuffl" in type(part).__name__.lower() for part in links(link))
    for name in ("shuffle", "_shuffle", "shuffled"):
        if isinstance(attributes.get(name), bool):
            return bool(attributes[name])
    if isinstance(link, RandomSampler | SequentialSampler):
        return isinstance(link, RandomSampler)
    return True if takes_epoch(link) else None


def shuffler(loader: object) -> object:
    """The link that is meant to make each epoch's order differ, or None."""
    found = _shuffling_source(loader)
    return shuffling_dataset(loader) if found is None else found


def shuffling_dataset(loader: object) -> object:
    """A map-style dataset that permutes itself by epoch, behind a sampler that does not shuffle."""
    if not loaders.is_sampled(loader) or _shuffling_source(loader) is not None:
        return None
    datasets = (link for link in links(loader.dataset) if takes_epoch(link))
    return next((link for link in datasets if shuffles(link) and permutes(link)), None)


def _shuffling_source(loader: object) -> object:
    candidates = links(loader, datasets=not loaders.is_indexed(loader))
    # A link that only passes the epoch on says nothing, where one inside it says that it does not shuffle.
    if outspoken := [link for link in candidates if shuffles(link) and _says_so(link)]:
        return outspoken[0]
    if any(shuffles(link) is False and _says_so(link) and not _is_default(link, loader) for link in candidates):
        return None
    return next((link for link in reversed(candidates) if shuffles(link)), None)


def _says_so(link: object) -> bool:
    named = {"shuffle", "_shuffle", "shuffled", "_ex_iterable"} & set(attributes_of(link))
    return bool(named) or isinstance(link, RandomSampler | SequentialSampler)


def _is_default(link: object, loader: object) -> bool:
    """A loader with a batch sampler of its own still makes a `SequentialSampler`, which it never uses."""
    return link is getattr(loader, "sampler", None) and loaders.sampler_of(loader) is not link


def shard_samplers(loader: object, world_size: int) -> list[Shard]:
    found = links(loader, datasets=False)
    return [link for link in found if loaders.is_stock_shard(link) and link.num_replicas == world_size]


def deals_to(link: object) -> int:
    """To how many ranks, as torch's samplers and Accelerate's shards declare it."""
    counts = map(attributes_of(link).get, ("num_replicas", "num_processes"))
    return next((count for count in counts if isinstance(count, int)), 1)


def share_that_is_dealt_again(loader: Loader) -> int | None:
    """The length of a `DistributedSampler` inside a batch sampler that shards too."""
    outer = loader.batch_sampler
    if deals_to(outer) > 1 and type(outer).__module__.startswith("accelerate."):
        return next((len(k) for k in links(loader, False) if loaders.is_stock_shard(k) and k.num_replicas > 1), None)
    return None


def repeats_on_purpose(loader: object) -> bool:
    """Repeated augmentation sends one sample to several ranks, so its sampler knows the rank."""
    names = ("num_repeats", "repetitions", "repeats")
    sharding = (
        held for held in map(attributes_of, links(loader, datasets=False)) if {"rank", "num_replicas"} & set(held)
    )
    counts = (held.get(name) for held in sharding for name in names)
    return any(isinstance(count, int) and count > 1 for count in counts)


def draws_with_replacement(sampler: object) -> bool:
    return attributes_of(sampler).get("replacement") is True


def always_starts_over(loader: object) -> bool:
    """Whether torch's own code makes each pass, without replacement. It keeps no place within an epoch."""
    if not (loaders.has_plain_iterator(loader) and loaders.is_indexed(loader)) or hasattr(loader, "load_state_dict"):
        return False
    sampler, batches = loaders.sampler_of(loader), loader.batch_sampler
    inner = loaders.wrapped_sampler(sampler) or sampler
    by_torch = getattr(type(inner), "__iter__", object).__module__.startswith("torch.utils.data")
    return by_torch and not draws_with_replacement(inner) and (batches is None or type(batches) is BatchSampler)


def shares_epoch(link: object) -> bool:
    """Whether its epoch lies in shared memory, where persistent workers see it change."""
    held = (value for name, value in attributes_of(link).items() if "epoch" in name)
    return any(isinstance(value, Tensor) or hasattr(value, "value") for value in held)


def epoch_counters(loader: object) -> Counters:
    return {place: epoch_of(link) for place, link in enumerate(links(loader)) if takes_epoch(link)}


def _names_in_methods(link: object, methods: Container[str] | None = None) -> set[str]:
    functions = (item for cls in type(link).__mro__[:-1] for item in vars(cls).items())
    chosen = (f for name, f in functions if (name != "__init__" if methods is None else name in methods))
    codes = (getattr(getattr(function, "__wrapped__", function), "__code__", None) for function in chosen)
    return {name for code in codes for name in getattr(code, "co_names", ())}


def permutes(link: object) -> bool:
    """Whether its own code shuffles something after it is made."""
    return not type(link).__module__.startswith(("torch.", "datasets.")) and bool(_names_in_methods(link) & _SHUFFLING)


def uses_random_numbers(sampler: object) -> bool:
    """Whether its `__iter__` draws without a generator of its own making."""
    if getattr(type(sampler), "__iter__", None) is RandomSampler.__iter__:  # it seeds one from the global stream
        return True
    names = _names_in_methods(sampler, ["__iter__"])
    return bool(names & {*_SHUFFLING, "sample", "multinomial"}) and not names & _SEEDING
