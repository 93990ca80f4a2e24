"""Compares the user's loader with the one that Lightning makes of it."""

import copy
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from lightning_ddp_guard.checks.sampling import randomness, rules
from lightning_ddp_guard.checks.sampling.rules import OverriddenSampler
from lightning_ddp_guard.compat import loaders
from lightning_ddp_guard.runtime.check import DATA_READY, EVALUATION_END, Check, Judgement, Passed

MAX_LISTED = 200_000


class KeptSampler(Check):
    rules = (OverriddenSampler,)
    no_evidence = "no DataLoader was prepared"
    stages = ("fit", "validate", "test")

    def attach(self) -> None:
        self._changes: list[list[Any]] | None = None
        self._seen: set[tuple[bool, int]] = set()
        self._counts = {True: 0, False: 0}
        loaders.on_sampler_injection(self.run.trainer, self.run.patches, self.run.shielded(self, self._note))

    def _note(self, given: Any, prepared: Any, training: bool) -> None:
        index = self._counts[training]
        self._counts[training] += 1
        if (training, index) in self._seen or not isinstance(given, DataLoader):
            return
        self._seen.add((training, index))
        self._changes = self._changes or []
        if prepared is not given and (
            change := _change(given, prepared, training and not self.run.trainer.overfit_batches)
        ):
            kind = "train" if training else "test" if self.run.trainer.testing else "validation"
            self._changes.append([f"{kind} loader {index}", *change])

    def observe(self, point: str) -> list[list[Any]] | None:
        if point not in (DATA_READY, EVALUATION_END):
            return None
        changes, self._changes, self._counts = self._changes, None, {True: 0, False: 0}
        return changes

    def judge(self, point: str, records: list[list[list[Any]]]) -> Judgement:
        changes = {change[0]: change for record in reversed(records) for change in record}
        yield from (rules.overridden_sampler(*change) for change in changes.values())
        yield Passed(OverriddenSampler)


def _change(given: Any, prepared: Any, shuffled: bool) -> tuple[str, str, str] | None:
    before, after = loaders.declared_batch_size(given), loaders.declared_batch_size(prepared)
    if before and after and before != after:
        return "batch", type(given.batch_sampler).__name__, f"the batch size fell from {before} to {after}"
    sampler, injected = loaders.sampler_of(given), loaders.sampler_of(prepared)
    name = type(sampler).__name__
    if injected is sampler or not loaders.is_stock_shard(injected):
        return None
    if loaders.wrapped_sampler(injected) is sampler:
        return None
    size = len(given.dataset)
    if loaders.has_length(sampler) and len(sampler) != size:
        return "samples", name, f"an epoch has {size:,} samples where it had {len(sampler):,}"
    if getattr(sampler, "replacement", False):
        return "samples", name, "it no longer draws with replacement"
    if type(sampler).__iter__ not in (RandomSampler.__iter__, SequentialSampler.__iter__):
        drawn = _listed(sampler) if size <= MAX_LISTED else None
        if drawn is not None and (len(drawn) != size or len(set(drawn)) != size):
            return "samples", name, f"it yielded {len(set(drawn)):,} different samples of the {size:,}"
        return "order", name, "its own __iter__ is no longer used"
    return (
        ("order", name, "training data is always shuffled")
        if shuffled and isinstance(sampler, SequentialSampler)
        else None
    )


def _listed(sampler: Any) -> list[int] | None:
    """One pass over a copy of a discarded sampler, leaving every generator as it was."""
    stand_in, cpu = copy.copy(sampler), torch.device("cpu")
    for name, value in vars(sampler).items():
        if isinstance(value, torch.Generator):
            vars(stand_in)[name] = torch.Generator(value.device).set_state(value.get_state())
        elif name != "data_source" and (
            type(value).__module__.startswith(("numpy", "random")) or type(value) in (list, dict)
        ):
            vars(stand_in)[name] = copy.copy(value) if type(value) in (list, dict) else copy.deepcopy(value)
    try:
        with randomness.OtherStream(randomness.states(cpu), cpu):
            return [int(index) for index, _ in zip(stand_in, range(2 * MAX_LISTED))]
    except Exception:  # it would never have run
        return None
