"""What goes into an evaluation: how many samples, and what state its metrics start with."""

import ast
from collections.abc import Iterable, Iterator

from torch import nn
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from lightning_ddp_guard.checks.metrics.judges.evaluation import CarriedUpdates, Scored
from lightning_ddp_guard.checks.metrics.rules import PaddedEvaluation, UnresetMetric
from lightning_ddp_guard.core.events import EvaluationBatchStarts, EvaluationLoadersReady, EvaluationStarts, Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.job import Job
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.engine.observer import STAGES_WITH_METRICS, Context, Observer
from lightning_ddp_guard.taps import loaders, metric_objects, source
from lightning_ddp_guard.taps.loaders import IndexTaps, Loader

_TRACKERS = ("MaxMetric", "MinMetric", "MinMaxMetric")


def loader_name(job: Job, index: int) -> str:
    return f"{'test' if job.stage == 'test' else 'validation'} loader {index}"


def count_of(loader: Loader, indices: object) -> int:
    return 1 if loader.batch_sampler is None or (length := loaders.length_of(indices)) is None else length


class UnpaddedEvaluation(Observer):
    rules = (PaddedEvaluation,)
    no_evidence = "no whole evaluation of a map-style dataset ran"
    stages = STAGES_WITH_METRICS
    among = "data"
    concerns = "evaluation loaders"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._indices = IndexTaps(self.taps)
        self._handed_out: dict[int, int] = {}
        self.listen(EvaluationLoadersReady, self._follow)

    def _follow(self, _: EvaluationLoadersReady) -> None:
        live = self.job.evaluation_loaders()
        self._indices.keep_only(live)
        self._handed_out.clear()
        for loader in live:
            self._indices.follow(loader, self._draw)

    def _draw(self, loader: Loader, source: Iterable[object]) -> Iterator[object]:
        def counting(batches: Iterator[object]) -> Iterator[object]:
            for indices in batches:
                self._handed_out[id(loader)] = self._handed_out.get(id(loader), 0) + count_of(loader, indices)
                yield indices

        self._handed_out[id(loader)] = 0
        return counting(iter(source))

    def observe(self, point: Point) -> Iterator[Scored]:
        job = self.job
        if point is not Point.EVALUATION_END or job.phase == "sanity check":
            return
        for index, (loader, limit) in enumerate(zip(job.evaluation_loaders(), job.evaluation_batch_limits())):
            sampler, count = loaders.sampler_of(loader), self._handed_out.get(id(loader))
            shard = sampler if isinstance(sampler, DistributedSampler) else None
            size = loaders.length_of(getattr(loader if shard is None else shard, "dataset", None))
            length = loaders.length_of(loader)
            if count is not None and size is not None and length is not None and limit >= length:
                sharded = (shard is not None and shard.num_replicas > 1) or count < size
                batch = loaders.declared_batch_size(loader) or 1
                yield Scored(loader_name(job, index), count, size, sharded, batch, job.stage == "test")


class ResetMetrics(Observer):
    """Update counts are read before and after the first batch, since a step may do the reset itself."""

    rules = (UnresetMetric,)
    no_evidence = "no torchmetrics object was computed in an evaluation"
    stages = STAGES_WITH_METRICS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._batches = 0
        self._metrics: dict[str, Metric] = {}
        self._carried: dict[str, int] = {}
        self.listen(EvaluationStarts, self._evaluation_starts)
        self.listen(EvaluationBatchStarts, self._batch_starts)

    def _evaluation_starts(self, _: EvaluationStarts) -> None:
        self._batches, self._metrics, self._carried = 0, {}, {}

    def _batch_starts(self, batch: EvaluationBatchStarts) -> None:
        self._batches = batch.number
        if batch.number == 1 and self.in_audited_pass:
            self._metrics = dict(_outermost_metrics(self.job.model))
            self._carried = {name: metric_objects.updates(metric) for name, metric in self._metrics.items()}
        elif batch.number == 2:
            self._keep_those_updated_since()

    def _keep_those_updated_since(self) -> None:
        self._carried = {n: c for n, c in self._carried.items() if 0 < c < metric_objects.updates(self._metrics[n])}

    def observe(self, point: Point) -> Iterator[CarriedUpdates]:
        if point is not Point.EVALUATION_END or not self._metrics:
            return
        if self._batches == 1:
            # With one batch, an update from the epoch-end hook cannot be told from the step's; trackers are left out.
            self._carried = {n: c for n, c in self._carried.items() if not _is_stock(self._metrics[n], _TRACKERS)}
            self._keep_those_updated_since()
        yield CarriedUpdates({n: c for n, c in self._carried.items() if metric_objects.was_computed(self._metrics[n])})

    def locate(self, finding: Finding) -> Line | None:
        """Where it is computed, which is where the reset belongs."""
        attribute = finding.subject.partition(".")[0]

        def computes(node: ast.AST) -> bool:
            return (
                isinstance(node, ast.Call) and "compute" in source.own_words(node) and attribute in source.path_of(node)
            )

        return source.first(source.methods(self.job.model), computes) or source.creation(
            self.job.model, finding.subject
        )


def _is_stock(module: nn.Module, kinds: tuple[str, ...]) -> bool:
    return any(cls.__module__.startswith("torchmetrics.") and cls.__name__ in kinds for cls in type(module).__mro__)


def _outermost_metrics(model: nn.Module) -> Iterator[tuple[str, Metric]]:
    """A wrapper such as `Running` or `MetricTracker` keeps its inner objects' state on purpose."""
    inside = "\0"
    for name, module in model.named_modules():
        keeps = _is_stock(module, ("Running", "MetricTracker"))
        if not name.startswith(inside) and (keeps or isinstance(module, Metric)):
            inside = f"{name}."
            if isinstance(module, Metric) and not keeps:
                yield name, module
