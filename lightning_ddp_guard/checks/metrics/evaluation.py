"""What goes into an evaluation: how many samples, and what state its metrics start with."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from lightning_ddp_guard.checks.metrics import rules
from lightning_ddp_guard.checks.metrics.rules import PaddedEvaluation, UnresetMetric
from lightning_ddp_guard.compat import loaders, results
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.runtime.check import EVALUATION_END, Check, Judgement, Passed

_STAGES = ("fit", "validate", "test")


def loader_name(trainer: Any, index: int) -> str:
    return f"{'test' if trainer.testing else 'validation'} loader {index}"


class UnpaddedEvaluation(Check):
    rules = (PaddedEvaluation,)
    no_evidence = "no whole evaluation of a map-style dataset ran"
    stages = _STAGES
    needs_own_data = True

    def attach(self) -> None:
        run = self.run
        self._taps = loaders.LoaderPatches(run.patches)
        self._handed_out: dict[int, int] = {}
        loaders.before_evaluation_iterators(run.trainer, run.patches, run.shielded(self, self._tap))

    def _tap(self) -> None:
        live = loaders.evaluation_loaders(self.run.trainer)
        self._taps.keep_only(live)
        self._handed_out.clear()
        for loader in live:
            if not loaders.is_stream(loader) and (patches := self._taps.fresh(loader)):
                loaders.tap_indices(loader, patches, partial(self._draw, id(loader), loader.batch_sampler is not None))

    def _draw(self, key: int, batched: bool, source: Iterable[Any]) -> Iterator[Any]:
        def counting(batches: Iterator[Any]) -> Iterator[Any]:
            for indices in batches:
                self._handed_out[key] = self._handed_out.get(key, 0) + (
                    len(indices) if batched and hasattr(indices, "__len__") else 1
                )
                yield indices

        self._handed_out[key] = 0
        return counting(iter(source))

    def observe(self, point: str) -> list[Any] | None:
        trainer = self.run.trainer
        if point != EVALUATION_END or trainer.sanity_checking:
            return None
        found: list[Any] = []
        for loader, limit in zip(loaders.evaluation_loaders(trainer), loaders.evaluation_batch_limits(trainer)):
            sampler, count = loaders.sampler_of(loader), self._handed_out.get(id(loader))
            source: Any = (
                sampler.dataset if isinstance(sampler, DistributedSampler) else getattr(loader, "dataset", None)
            )
            if count is None or not loaders.has_length(loader) or not loaders.has_length(source) or limit < len(loader):
                found.append(None)
            else:
                sharded = (isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1) or count < len(source)
                found.append(
                    {
                        "count": count,
                        "size": len(source),
                        "sharded": sharded,
                        "batch": loaders.declared_batch_size(loader) or 1,
                    }
                )
        return found

    def judge(self, point: str, records: list[list[Any]]) -> Judgement:
        trainer = self.run.trainer
        for index, seen in enumerate(zip(*records)):
            if all(seen):
                size, counts = seen[0]["size"], [entry["count"] for entry in seen]
                one_set = ranks.agree(entry["size"] for entry in seen) and all(entry["sharded"] for entry in seen)
                if one_set and 0 < sum(counts) - size < len(seen) * seen[0]["batch"]:
                    declined = self.repairs(PaddedEvaluation)
                    yield rules.padded_evaluation(loader_name(trainer, index), size, counts, trainer.testing, declined)
                else:
                    yield Passed(PaddedEvaluation)


class ResetMetrics(Check):
    """Update counts are read before and after the first batch, since a step may do the reset itself."""

    rules = (UnresetMetric,)
    no_evidence = "no torchmetrics object was computed in an evaluation"
    stages = _STAGES

    def evaluation_starts(self) -> None:
        self._batches = 0
        self._metrics: dict[str, Metric] = {}
        self._carried: dict[str, int] = {}

    def evaluation_batch_starts(self, batch: Any, loader: int) -> None:
        self._batches += 1
        if self._batches == 1:
            self._metrics = dict(self._outermost_metrics())
            self._carried = {name: results.metric_updates(metric) for name, metric in self._metrics.items()}
        elif self._batches == 2:
            self._keep_those_updated_since()

    def _outermost_metrics(self) -> Iterator[tuple[str, Metric]]:
        """A wrapper such as `Running` or `MetricTracker` keeps its inner objects' state on purpose."""
        inside = "\0"
        for name, module in self.run.module.named_modules():
            keeps = type(module).__name__.startswith(("Running", "MetricTracker"))
            if not name.startswith(inside) and (keeps or isinstance(module, Metric)):
                inside = f"{name}."
                if isinstance(module, Metric) and not keeps:
                    yield name, module

    def _keep_those_updated_since(self) -> None:
        self._carried = {n: c for n, c in self._carried.items() if 0 < c < results.metric_updates(self._metrics[n])}

    def observe(self, point: str) -> dict[str, int] | None:
        if point != EVALUATION_END or not self._metrics:
            return None
        if self._batches == 1:
            # With one batch, an update from the epoch-end hook cannot be told from the step's; trackers are left out.
            self._carried = {
                n: c
                for n, c in self._carried.items()
                if type(self._metrics[n]).__name__ not in ("MaxMetric", "MinMetric", "MinMaxMetric")
            }
            self._keep_those_updated_since()
        return {name: count for name, count in self._carried.items() if results.was_computed(self._metrics[name])}

    def judge(self, point: str, records: list[dict[str, int]]) -> Judgement:
        carried = {name: count for record in reversed(records) for name, count in record.items()}
        yield from (rules.unreset_metric(name, count) for name, count in carried.items())
        yield Passed(UnresetMetric)
