"""Compares how the ranks were set up, before DDP's first broadcast."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import torch
import torchmetrics

from lightning_ddp_guard.checks.divergence import rules
from lightning_ddp_guard.checks.divergence.rules import MismatchedConfig
from lightning_ddp_guard.compat import ddp
from lightning_ddp_guard.compat.namespaces import namespace_of
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Severity
from lightning_ddp_guard.core.text import looks_secret, words_of
from lightning_ddp_guard.runtime.check import SETUP, Ask, Check, Judgement, Passed
from lightning_ddp_guard.runtime.fingerprint import combine

MAX_HYPERPARAMETERS = 500
_LOOP_SETTINGS = [
    "max_epochs",
    "max_steps",
    "min_epochs",
    "min_steps",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "val_check_interval",
    "check_val_every_n_epoch",
    "reload_dataloaders_every_n_epochs",
]
_LOCAL_WORDS = {
    "rank",
    "seed",
    "gpu",
    "gpus",
    "device",
    "node",
    "worker",
    "workers",
    "port",
    "pid",
    "time",
    "timestamp",
    "id",
    "idx",
    "shard",
    "threads",
    "cpus",
}


class SameConfig(Check):
    rules = (MismatchedConfig,)
    stages = ("fit", "validate", "test")
    needs_replicas = True

    def observe(self, point: str) -> dict[str, str] | None:
        return {what: combine([table]) for what, table in self._tables().items()} if point == SETUP else None

    def _tables(self) -> dict[str, Any]:
        trainer, module = self.run.trainer, self.run.module
        ignored = ddp.ignored_names(module)
        loop = _LOOP_SETTINGS if self.run.stage == "fit" else []
        values = dict(entry for entry, _ in zip(_flatten(module.hparams, ""), range(MAX_HYPERPARAMETERS)))
        return {
            "tensors": [
                [name, _describe(tensor)]
                for name, tensor in (*module.named_parameters(), *module.named_buffers())
                if name not in ignored
            ],
            "Trainer settings": {name: repr(getattr(trainer, name, None)) for name in (*loop, "precision")},
            "hyperparameters": {name: _shown(name, values[name]) for name in sorted(values)},
            "library versions": {
                library.__name__: str(library.__version__) for library in (torch, namespace_of(trainer), torchmetrics)
            },
        }

    def answer(self, question: dict[str, list[int]]) -> dict[str, Any]:
        asked = [what for what, chosen in question.items() if self.run.rank in chosen]
        return {what: table for what, table in self._tables().items() if what in asked} if asked else {}

    def judge(self, point: str, records: list[dict[str, str]]) -> Judgement:
        digests = {what: [record[what] for record in records] for what in records[0]}
        asked = {w: [g[0] for g in ranks.groups(d).values()][:4] for w, d in digests.items() if not ranks.agree(d)}
        answers = (yield Ask(asked)) if asked else []
        for what, chosen in asked.items():
            tables = {rank: answers[rank][what] for rank in chosen}
            if what == "tensors":
                rows = next(row for row in zip_longest(*tables.values()) if not ranks.agree(row))
                values = {rank: " ".join(row or ["nothing"]) + " at this place" for rank, row in zip(tables, rows)}
                names = list(dict.fromkeys(row[0] for row in rows if row))
                yield rules.mismatched_config("error", what, names, rules.spread(values, digests[what]))
                continue
            by_severity: dict[Severity, list[str]] = {}
            for name in rules.differing(tables):
                if self.considers(MismatchedConfig, name):
                    by_severity.setdefault(_severity(what, name, tables[chosen[0]][name]), []).append(name)
            for severity, names in by_severity.items():
                values = {rank: _masked(table[names[0]], rank) for rank, table in tables.items()}
                yield rules.mismatched_config(severity, what, names, rules.spread(values, digests[what]))
        yield Passed(MismatchedConfig)


def _describe(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return "(lazy)"
    return f"{tuple(tensor.shape)} {str(tensor.dtype)[6:]}{'' if tensor.requires_grad else ', not trained'}"


def _flatten(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    value = vars(value) if isinstance(value, Namespace) else value
    if isinstance(value, Mapping) and path.count(".") < 6:
        for key in value:
            try:
                child = value[key]
            except Exception:  # a config library's missing or unresolved entry
                continue
            yield from _flatten(child, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list | tuple) and path.count(".") < 6:
        yield from _flatten(dict(enumerate(value[:16])), path)
    elif isinstance(value, int | float | str):
        yield path, value


def _shown(name: str, value: int | float | str) -> str:
    """A number as it is; text and secrets as a marked digest, which `_masked` keeps out of the report."""
    hidden = isinstance(value, str) or looks_secret(name)
    return f"#{combine([value])}" if hidden else repr(value)


def _masked(shown: str, rank: int) -> str:
    return f"(rank {rank}'s value, hidden)" if shown.startswith("#") else shown


def _severity(what: str, name: str, shown: str) -> Severity:
    if what == "Trainer settings":
        return "error"
    local = shown.startswith("#") or words_of(name) & _LOCAL_WORDS
    return "info" if what == "hyperparameters" and local else "warning"
