"""The names of loaders, and the user's lines that make them."""

import ast

from lightning_ddp_guard.checks.sampling import chain
from lightning_ddp_guard.core.job import Job
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.taps import loaders, source

_DRAWS = {"rand", "randn", "randint", "rand_like", "randn_like", "randperm", "normal", "uniform", "multinomial"}
_DRAWS |= {"bernoulli", "sample", "rsample", "random", "generate"}


def evaluation_loader(job: Job, index: int) -> str:
    return f"{job.stage if job.stage in ('test', 'predict') else 'validation'} loader {index}"


def of_loader(job: Job, name: str, *words: str) -> Line | None:
    """The one call with any of these names or keywords where the loader is made; failing that, that place."""
    place = job.line_of("training loaders" if name.startswith("train") else "evaluation loaders")
    function = source.function_at(place)
    for word in words if function else ():
        calls = [node for node in function.nodes() if word in source.own_words(node)] if function else []
        if function and len(calls) == 1:
            return function.line(calls[0])
    return place


def of_order(job: Job, name: str, by_shuffler: bool) -> Line | None:
    """The user's own class that decides what a training loader delivers, if there is one."""
    live, position = job.training_loaders(), int(name.rpartition(" ")[2])
    if position >= len(live):
        return None
    loader, sampler = live[position], loaders.sampler_of(live[position])
    stream = None if loaders.is_indexed(loader) else getattr(loader, "dataset", loader)
    deciding = [chain.shuffler(loader) if by_shuffler else None, stream, loaders.wrapped_sampler(sampler), sampler]
    if by_shuffler and job.trainer is None and chain.takes_epoch(deciding[0]):
        return job.line_of("epoch")  # set_epoch belongs just above it
    own = (source.definition(link, "__iter__", "set_epoch") for link in deciding if link is not None)
    return next(filter(None, own), None) or of_loader(job, name, type(sampler).__name__, "DataLoader")


def of_split(loaders_at: Line | None) -> Line | None:
    """The one call that splits data, in the file that makes the loaders."""
    whole = source.module_at(loaders_at)
    calls = whole.calls("random_split", "train_test_split") if whole else []
    return whole.line(calls[0]) if whole and len(calls) == 1 else None


def of_set_epoch(job: Job) -> Line | None:
    """Where the model or a callback calls it already."""
    code = (method for owner in (job.model, *job.helpers) for method in source.methods(owner))
    return source.first(code, lambda node: "set_epoch" in source.own_words(node))


def of_draws(job: Job, hook: str) -> Line | None:
    """The first draw in a step, or in the hooks whose names begin so."""
    family = hook.partition("*")[0]
    hooks = [
        m
        for owner in (job.model, *job.helpers)
        for m in source.methods(owner)
        if m.name.startswith(family) and m.name.endswith(hook.rpartition("*")[2])
    ]
    return source.first(hooks, _draws) or next((function.line() for function in hooks), None)


def _draws(node: ast.AST) -> bool:
    return bool(_DRAWS & source.own_words(node))
