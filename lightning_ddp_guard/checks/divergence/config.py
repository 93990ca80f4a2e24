"""Notes how this rank was set up, before DDP's first broadcast."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from itertools import islice

import torch
import torchmetrics

from lightning_ddp_guard.checks.divergence.judges.config import HIDDEN, ListSetup, Setup, Table
from lightning_ddp_guard.checks.divergence.rules import MismatchedConfig
from lightning_ddp_guard.core.events import Point
from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.record import Memo, Message
from lightning_ddp_guard.core.text import looks_secret
from lightning_ddp_guard.engine.observer import STAGES_WITH_METRICS, Observer
from lightning_ddp_guard.taps import ddp, meshes, source
from lightning_ddp_guard.taps.fingerprint import combine

MAX_HYPERPARAMETERS = 500
Plain = int | float | str


class Configuration(Observer):
    rules = (MismatchedConfig,)
    among = "model"
    stages = STAGES_WITH_METRICS
    needs_replicas = True

    def observe(self, point: Point) -> Iterator[Setup]:
        if point is Point.SETUP:
            self._digests = {what: combine([table]) for what, table in self._tables().items()}
            yield Setup(self._digests)

    def hear(self, message: Message | Memo) -> Iterator[Setup]:
        if isinstance(message, ListSetup):
            tables = {what: table for what, table in self._tables().items() if self.rank in message.ranks.get(what, ())}
            yield Setup(self._digests, tables)

    def locate(self, finding: Finding) -> Line | None:
        return source.creation(self.job.model, finding.subject) or self.job.line_of("loop")

    def _tables(self) -> dict[str, Table]:
        job, ignored = self.job, ddp.ignored_names(self.job.model)
        tensors = [*meshes.named_parameters(job.model).items(), *job.model.named_buffers()]
        if job.topology.why_no_weights or job.topology.is_unsynced:  # nothing pairs them; they may be stages
            tensors = []
        values = dict(islice(_flatten(job.hyperparameters(), ""), MAX_HYPERPARAMETERS))
        versions = {"torch": str(torch.__version__), **job.library_versions(), "torchmetrics": torchmetrics.__version__}
        return {
            "tensors": {name: _describe(tensor) for name, tensor in tensors if name not in ignored},
            "Trainer settings": {name: repr(value) for name, value in job.loop_settings().items()},
            "hyperparameters": {name: _shown(name, values[name]) for name in sorted(values)},
            "library versions": versions,
        }


def _describe(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return "(lazy)"
    return f"{tuple(tensor.shape)} {str(tensor.dtype)[6:]}{'' if tensor.requires_grad else ', not trained'}"


def _flatten(value: object, path: str) -> Iterator[tuple[str, Plain]]:
    value = vars(value) if isinstance(value, Namespace) else value
    if isinstance(value, Mapping) and path.count(".") < 6:
        for key in islice(value, MAX_HYPERPARAMETERS):
            try:
                child = value[key]
            except Exception:  # a config library's missing or unresolved entry
                continue
            yield from _flatten(child, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list | tuple) and path.count(".") < 6:
        yield from _flatten(dict(enumerate(value[:16])), path)
    elif isinstance(value, int | float | str):
        yield path, value


def _shown(name: str, value: Plain) -> str:
    """A number as it is; text and secrets as a digest, which stays out of the report."""
    if isinstance(value, str) or looks_secret(name):
        return HIDDEN + combine([value[: 1 << 16] if isinstance(value, str) else value])
    return repr(float(value) if isinstance(value, float) else value)
