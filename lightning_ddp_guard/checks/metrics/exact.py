"""Evaluation without padding, in which a rank may get one batch fewer, or none."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler
from torchmetrics import Metric

from lightning_ddp_guard.checks.metrics.evaluation import loader_name
from lightning_ddp_guard.checks.metrics.own_collectives import could_hang
from lightning_ddp_guard.checks.metrics.rules import PaddedEvaluation
from lightning_ddp_guard.compat import ddp, loaders, results
from lightning_ddp_guard.compat.patches import Patches
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.text import plural
from lightning_ddp_guard.runtime.check import Check, Judgement, Tell

PLAN = "exact-evaluation"
TEMPLATES = "empty-ranks"


class ExactEvaluation:
    """A part of `MetricRepair`, which passes on what is told and judged at these two points."""

    def __init__(self, check: Check) -> None:
        self._check, self._run = check, check.run
        run = self._run
        self.active = False
        self._shares: dict[int, int] = {}  # this rank's real samples, by loader
        self._some_rank_is_empty = False
        self._read_loaders: Callable[[], None] | None = None
        self._taps = loaders.LoaderPatches(run.patches)
        self._this_evaluation = Patches()
        run.patches.defer(self._this_evaluation.undo)
        loaders.after_evaluation_batches(run.trainer, run.patches, self._finish)
        loaders.before_evaluation_iterators(run.trainer, run.patches, run.shielded(check, self._plan))

    def _plan(self) -> None:
        trainer, world = self._run.trainer, self._run.world_size
        self._this_evaluation.undo()
        self.active, self._shares, self._some_rank_is_empty, self._read_loaders = False, {}, False, None
        live = loaders.evaluation_loaders(trainer)
        self._taps.keep_only(live)
        for loader in live:  # now, even for the sanity check, because a persistent iterator is made once
            if not loaders.is_stream(loader) and (patches := self._taps.fresh(loader)):
                loaders.tap_indices(loader, patches, partial(self._draw, id(loader), loader.batch_sampler is not None))
        if trainer.sanity_checking:
            return
        limits = loaders.evaluation_batch_limits(trainer)
        sizes = [
            self._padded_size(loader, limit)
            if self._check.considers(PaddedEvaluation, loader_name(trainer, index))
            else 0
            for index, (loader, limit) in enumerate(zip(live, limits))
        ]
        uneven = any(
            size and size // world % (loaders.declared_batch_size(loader) or 1) == 0
            for loader, size in zip(live, sizes)
        )
        safe = any(sizes) and not could_hang(trainer, uneven)
        self._run.meet(self._check, PLAN, {"sizes": sizes, "uneven": uneven, "safe": safe})

    def _padded_size(self, loader: Any, limit: float) -> int:
        """The real size of a set that the sampler pads at its end; else 0."""
        sampler, world = loaders.sampler_of(loader), self._run.world_size
        if loaders.is_stream(loader) or not loaders.has_plain_iterator(loader) or not loaders.is_stock_shard(sampler):
            return 0
        assert isinstance(sampler, DistributedSampler)
        batches = loader.batch_sampler
        plain = batches is None or (type(batches) is BatchSampler and not batches.drop_last)
        size = len(sampler.dataset)  # type: ignore[arg-type]
        mine = (sampler.num_replicas, sampler.rank) == (world, self._run.rank)
        return size if plain and mine and sampler.total_size > size and limit >= len(loader) else 0

    def _draw(self, key: int, batched: bool, source: Iterable[Any]) -> Iterator[Any]:
        def trimmed(batches: Iterator[Any], left: float) -> Iterator[Any]:
            for indices in batches:
                if left <= 0:
                    return
                yield indices[: int(left)] if batched and left < len(indices) else indices
                left -= len(indices) if batched else 1

        left = self._shares.get(key, math.inf)
        return iter(source) if math.isinf(left) else trimmed(iter(source), left)

    def _finish(self) -> None:
        if self._read_loaders is not None:
            if self._some_rank_is_empty:
                self._run.shielded(self._check, self._fill_empty_ranks)()
            self._read_loaders()

    def _metrics(self) -> dict[str, Metric]:
        return {name: module for name, module in self._run.module.named_modules() if isinstance(module, Metric)}

    def _fill_empty_ranks(self) -> None:
        """Rank 0 always has a batch, so it says which keys and which kinds of state the others need."""
        keys = {
            item.key: item.meta() for item in results.logged(results.collection(self._run.trainer)) if item.on_epoch
        }
        lists = [
            (name, state, str(value[0].dtype).removeprefix("torch."), value[0].shape[1:])
            for name, metric in self._metrics().items()
            for state, value in results.metric_states(metric).items()
            if isinstance(value, list) and value and isinstance(value[0], Tensor)
        ]
        self._run.meet(self._check, TEMPLATES, {"keys": keys, "lists": lists} if self._run.rank == 0 else {})

    def judge(self, point: str, records: list[dict[str, Any]]) -> Judgement:
        if point == TEMPLATES:
            yield Tell({TEMPLATES: records[0]})
        elif ranks.agree(records) and records[0]["safe"]:
            yield Tell({PLAN: records[0]})
            for index, size in enumerate(records[0]["sizes"]):
                if size:
                    yield PaddedEvaluation.repair(
                        loader_name(self._run.trainer, index),
                        f"Each of the {size:,} samples is now scored once; the sampler would have repeated"
                        f" {plural(-size % len(records), 'sample')}.",
                        fix=f"evaluate on one device, or on a number of ranks that divides {size:,}",
                    )

    def hear(self, message: dict[str, Any]) -> None:
        self._start(message[PLAN]) if PLAN in message else self._adopt(message[TEMPLATES])

    def _start(self, plan: dict[str, Any]) -> None:
        run, trainer = self._run, self._run.trainer
        live = loaders.evaluation_loaders(trainer)
        self.active = True
        self._shares = {
            id(loader): len(range(run.rank, size, run.world_size)) for loader, size in zip(live, plan["sizes"]) if size
        }
        self._some_rank_is_empty = any(0 < size < run.world_size for size in plan["sizes"])
        if plan["uneven"]:
            results.switch_off_reductions(results.collection(trainer), self._this_evaluation)
            ddp.broadcast_buffers_now(trainer)
            loop = loaders.evaluation_loop(trainer)
            self._read_loaders = results.read_loaders_at_the_end(trainer, self._this_evaluation, loop, len(live))

    def _adopt(self, templates: dict[str, Any]) -> None:
        trainer, metrics = self._run.trainer, self._metrics()
        own = {item.key for item in results.logged(results.collection(trainer))}
        for key, meta in templates["keys"].items():
            if key not in own:
                results.add_empty_key(trainer, meta)
        for name, state, dtype, shape in templates["lists"]:
            if name in metrics and not (value := getattr(metrics[name], state)):
                value.append(torch.empty((0, *shape), dtype=getattr(torch, dtype), device=metrics[name].device))
