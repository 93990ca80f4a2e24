"""Notes how long each rank takes a shared dataset to be."""

from collections.abc import Iterator

from torch.utils.data import DistributedSampler

from lightning_ddp_guard.checks.sampling import chain, places
from lightning_ddp_guard.checks.sampling.judges.layout import SampledItems
from lightning_ddp_guard.checks.sampling.judges.sizes import DatasetSize, ShowDataset, SizedItems
from lightning_ddp_guard.checks.sampling.members import members_of
from lightning_ddp_guard.checks.sampling.rules import MismatchedDataset
from lightning_ddp_guard.checks.sampling.shape import Shape
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.engine.observer import ALL_STAGES, Context, Observer
from lightning_ddp_guard.taps import loaders


class DatasetSizes(Observer):
    rules = (MismatchedDataset,)
    no_evidence = "no loader has a DistributedSampler"
    stages = ALL_STAGES
    among = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settled: set[str] = set()

    def _loaders(self, training: bool) -> dict[str, object]:
        if training:
            return {f"train loader {index}": loader for index, loader in enumerate(self.job.training_loaders())}
        return {places.evaluation_loader(self.job, i): each for i, each in enumerate(self.job.evaluation_loaders())}

    def _size(self, name: str, loader: object) -> DatasetSize | None:
        """A `DistributedSampler` takes for granted that an index means the same on all ranks."""
        shards = (link for link in chain.links(loader, datasets=False) if isinstance(link, DistributedSampler))
        if not loaders.is_sampled(loader) or not any(getattr(s, "num_replicas", 0) == self.world_size for s in shards):
            return None
        size, batches = loaders.length_of(loader.dataset), loaders.length_of(loader)
        return None if size is None else DatasetSize(name, size, batches if name.startswith("train") else None)

    def observe(self, point: Point) -> Iterator[DatasetSize]:
        if point in (Point.DATA_READY, Point.FIRST_PREDICTIONS) or self.follows_evaluations(point):
            for name, loader in self._loaders(training=point is Point.DATA_READY).items():
                if name not in self._settled and (size := self._size(name, loader)):
                    yield size

    def hear(self, message: Message | Memo) -> Iterator[SizedItems]:
        if isinstance(message, ShowDataset):
            self._settled.add(name := message.loader)
            loader = self._loaders(training=name.startswith("train"))[name]
            members = members_of(getattr(loader, "dataset", None)) if self.rank in message.asked else None
            ids = members.ids.tolist() if members and members.by_content else []
            if size := self._size(name, loader):
                yield SizedItems(name, size, SampledItems(name, Shape(size=size.size), False, ids))

    def locate(self, finding: Finding) -> Line | None:
        return places.of_loader(self.job, finding.subject)
