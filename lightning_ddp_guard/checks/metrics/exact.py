"""Evaluation without padding, in which a rank may get one batch fewer, or none."""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.utils.data import BatchSampler
from torchmetrics import Metric

from lightning_ddp_guard.checks.metrics import own_collectives
from lightning_ddp_guard.checks.metrics.evaluation import count_of, loader_name
from lightning_ddp_guard.checks.metrics.judges.evaluation import (
    DropPadding,
    ListState,
    LogLikeThis,
    PaddedSets,
    WhatWasLogged,
)
from lightning_ddp_guard.checks.metrics.own_collectives import Needs
from lightning_ddp_guard.checks.metrics.rules import PaddedEvaluation
from lightning_ddp_guard.core import events
from lightning_ddp_guard.core.logs import Logged
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.core.status import Wait
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.engine.observer import STAGES_WITH_METRICS
from lightning_ddp_guard.engine.repair import Repair
from lightning_ddp_guard.taps import ddp, loaders, metric_objects
from lightning_ddp_guard.taps.collectives import Collective, tap_collectives
from lightning_ddp_guard.taps.loaders import IndexTaps, Loader

HAS_COLLECTIVES = "the evaluation has collectives of its own, which unequal batches could hang"


class EvaluationIsExact(events.Event):
    """Whoever listens combines the logged values by name."""

    exact: bool


class ExactEvaluation(Repair):
    """Padding lies in a loader's last batch, so a collective that is seen before then still calls the repair off."""

    rules = (PaddedEvaluation,)
    stages = STAGES_WITH_METRICS
    among = "data"

    def apply(self) -> None:
        self._plan = PaddedSets((), uneven=False)
        self._shares: dict[int, int] = {}  # this rank's real samples, by loader, until its last batch is drawn
        self._trimmed: set[int] = set()
        self._some_rank_is_empty = False
        self._in_code: Needs | None = None
        self._seen = Needs()
        self._indices = IndexTaps(self.taps)
        self._this_evaluation, self._its_batches = self.taps.nested(), self.taps.nested()
        self.listen(events.EvaluationBatchesEnded, self._batches_ended)
        self.listen(events.EvaluationLoadersReady, self._prepare)
        self.listen(events.EvaluationBatchStarts, self._batch_starts)

    def _prepare(self, _: events.EvaluationLoadersReady) -> None:
        self._this_evaluation.remove()
        self._shares, self._trimmed, self._some_rank_is_empty = {}, set(), False
        live = self.job.evaluation_loaders()
        self._indices.keep_only(live)
        for loader in live:  # now, even for the sanity check, because a persistent iterator is made once
            self._indices.follow(loader, self._draw)
        combined_by_name = self.publish(EvaluationIsExact(False))
        if self.job.phase == "sanity check":
            return
        sizes = [self._padded_size(i, *pair) for i, pair in enumerate(zip(live, self.job.evaluation_batch_limits()))]
        if any(sizes):
            batches = [loaders.declared_batch_size(loader) or 1 for loader in live]
            uneven = any(size and size // self.world_size % batch == 0 for size, batch in zip(sizes, batches))
            obstacle = self._why_unsafe(uneven) if combined_by_name else "the repair of logged values is off"
            self._plan = PaddedSets(sizes, uneven, obstacle)
            self.meet("exact-evaluation", self._plan, wait=Wait.WHILE_THEY_WORK)

    def _why_unsafe(self, uneven: bool) -> str:
        if reason := self.job.topology.why_no_replicas:
            return f"{reason}, so each forward may be a collective"
        self._in_code = self._in_code or own_collectives.in_code(self.job)
        return HAS_COLLECTIVES if (self._in_code | self._seen).forbid(uneven) else ""

    def _padded_size(self, index: int, loader: object, limit: float) -> int:
        """The real size of a set that the sampler pads at its end; else 0."""
        sampler = loaders.sampler_of(loader)
        if not (loaders.is_indexed(loader) and loaders.has_plain_iterator(loader) and loaders.is_stock_shard(sampler)):
            return 0
        batches, size = loader.batch_sampler, loaders.length_of(sampler.dataset) or 0
        plain = batches is None or (type(batches) is BatchSampler and not batches.drop_last)
        mine = (sampler.num_replicas, sampler.rank) == (self.world_size, self.rank)
        wanted = self.settings.repairs(PaddedEvaluation, loader_name(self.job, index))
        return size if wanted and plain and mine and sampler.total_size > size and limit >= len(loader) else 0

    def hear(self, message: Message | Memo) -> None:
        if isinstance(message, DropPadding):
            self._start()
        elif isinstance(message, LogLikeThis):
            self._adopt(message.example)

    def _start(self) -> None:
        sizes = zip(self.job.evaluation_loaders(), self._plan.sizes)
        self._shares = {id(loader): len(range(self.rank, size, self.world_size)) for loader, size in sizes if size}
        self._some_rank_is_empty = any(0 < size < self.world_size for size in self._plan.sizes)
        self._this_evaluation.defer(self._shares.clear)
        self.publish(EvaluationIsExact(True))
        if self._plan.uneven:
            ddp.broadcast_buffers_now(self.job.ddp)
            self._this_evaluation.defer(self.controls.logs.allow_uneven_batches())

    def _draw(self, loader: Loader, source: Iterable[object]) -> Iterator[object]:
        def trimmed(batches: Iterator[object], last: int) -> Iterator[object]:
            drawn = 0
            for number, indices in enumerate(batches, 1):
                if number == last and (share := self._shares.pop(id(loader), None)) is not None:
                    self._trimmed.add(id(loader))
                    if share == drawn:
                        return
                    indices = indices if loader.batch_sampler is None else cast(list[int], indices)[: share - drawn]
                drawn += count_of(loader, indices)
                yield indices

        return trimmed(iter(source), loaders.length_of(source) or 0) if id(loader) in self._shares else iter(source)

    def _batch_starts(self, batch: events.EvaluationBatchStarts) -> None:
        if batch.number == 1 and (self._shares or self.job.phase == "sanity check"):
            tap_collectives(self._its_batches, self._note_collective)

    def _note_collective(self, call: Collective) -> None:
        self._seen |= own_collectives.of_call(call)
        if self._shares and self._seen.forbid(self._plan.uneven):
            self._shares.clear()
            self.decline(PaddedEvaluation, HAS_COLLECTIVES)

    def _batches_ended(self, _: events.EvaluationBatchesEnded) -> None:
        self._its_batches.remove()
        if self._some_rank_is_empty:
            example = self._example() if self.rank == 0 else WhatWasLogged({}, [])
            self.meet("empty-ranks", example, wait=Wait.AS_THE_JOB_WOULD)
        for index, (loader, size) in enumerate(zip(self.job.evaluation_loaders(), self._plan.sizes)):
            if id(loader) in self._trimmed:
                repeats = plural(-size % self.world_size, "sample")
                message = f"Each of the {size:,} samples is now scored once; the sampler would have repeated {repeats}."
                fix = f"evaluate on one device, or on a number of ranks that divides {size:,}"
                self.announce(PaddedEvaluation.repair(loader_name(self.job, index), message, fix=fix))

    def _metrics(self) -> dict[str, Metric]:
        return {name: module for name, module in self.job.model.named_modules() if isinstance(module, Metric)}

    def _logged(self) -> Sequence[Logged]:
        return self.job.trainer.logs.keys() if self.job.trainer else ()

    def _example(self) -> WhatWasLogged:
        lists = [
            ListState(name, state, str(value[0].dtype).removeprefix("torch."), list(value[0].shape[1:]))
            for name, metric in self._metrics().items()
            for state, value in metric_objects.states(metric).items()
            if isinstance(value, list) and value and isinstance(value[0], Tensor)
        ]
        return WhatWasLogged({item.key: item.template() for item in self._logged() if item.on_epoch}, lists)

    def _adopt(self, example: WhatWasLogged) -> None:
        own, metrics = {item.key for item in self._logged()}, self._metrics()
        for key, template in example.keys.items():
            if key not in own:
                self.controls.logs.add_empty_key(template)
        for like in example.lists:
            if like.metric in metrics and not (rows := getattr(metrics[like.metric], like.state)):
                dtype, device = getattr(torch, like.dtype), metrics[like.metric].device
                rows.append(torch.empty((0, *like.shape), dtype=dtype, device=device))
