"""Compares weights, gradients and optimizers: one digest first, and details only after it differs."""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any, TypedDict
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_ddp_guard.checks.divergence import rules, tensors
from lightning_ddp_guard.checks.divergence.rules import DivergedOptimizer, DivergedWeights, UnsyncedGradients
from lightning_ddp_guard.compat import ddp
from lightning_ddp_guard.compat.patches import Patches, Unavailable
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.runtime import check as points
from lightning_ddp_guard.runtime import fingerprint
from lightning_ddp_guard.runtime.check import Ask, Check, Judgement, Passed

MAX_KINDS = 4  # of ranks that are asked for details
MAX_VALUES = 4096  # that the size of the gap is read from
KEPT_AUDITS = 24  # on each side of a divergence, for the report's picture

_write_counts: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()  # of each model that was trained


class Record(TypedDict):
    weights: str
    settings: str
    gradients: str | None  # None where no step was watched
    reloaded: bool


class SameReplicas(Check):
    rules = (DivergedWeights, UnsyncedGradients, DivergedOptimizer)
    no_evidence = "no optimizer step was audited"
    stages = ("fit", "validate", "test", "predict")
    needs_replicas = True

    def attach(self) -> None:
        self._inventory = tensors.Inventory(self.run.trainer)
        self._gradients: dict[str, int] = {}
        self._seen: dict[str, Any] = {}  # what the latest record was made from
        self._equal_at = "No audit had found them equal."
        self._told: set[str] = set()

    def model_wrapped(self) -> None:
        if ddp.uses_local_sgd(self.run.trainer):
            raise Unavailable("ranks differ by design under local SGD")

    def watch(self, patches: Patches) -> None:
        # After the step, because until then the user may still average gradients by hand.
        hook = torch.compiler.disable(self.run.shielded(self, self._note_gradients))
        patches.defer(register_optimizer_step_post_hook(hook).remove)

    def _note_gradients(self, optimizer: Any, *_: Any) -> None:
        used = {n: t.grad for n, t in self._inventory.stepped_by(optimizer).items() if t.grad is not None}
        self._gradients |= zip(used, fingerprint.digests(list(used.values())))

    def _compared(self) -> dict[str, Tensor]:
        named = self._inventory.named()
        if not self.options.ignore or self.options.ignores(DivergedWeights.id):
            return named
        return {name: tensor for name, tensor in named.items() if self.considers(DivergedWeights, name)}

    def observe(self, point: str) -> Record | None:
        run = self.run
        if point == points.SETUP:
            if run.module not in _write_counts:
                return None  # a new model's weights may differ until DDP copies rank 0's
        elif run.stage != "fit" or not run.count or point in (points.DATA_READY, points.FIRST_BATCH):
            return None
        named = self._compared()
        weights = dict(zip(named, fingerprint.digests(list(named.values()))))
        settings = {} if point == points.SETUP else tensors.optimizer_settings(run.trainer, self._inventory.ignored())
        gradients, self._gradients = self._gradients, {}
        self._seen = {"weights": weights, "settings": settings, "gradients": gradients}
        reloaded = False
        if point == points.SETUP or run.module not in _write_counts or point == points.FIT_END:
            before = _write_counts.get(run.module, [])
            _write_counts[run.module] = now = [p._version for p in run.module.parameters()]
            reloaded = all(new > old for new, old in zip(now, before))
        return {
            "weights": fingerprint.combine(weights.values()),
            "settings": fingerprint.combine(settings.values()),
            "gradients": fingerprint.combine(gradients.values()) if gradients else None,
            "reloaded": reloaded,
        }

    def answer(self, question: dict[str, Any]) -> Any:
        if self.run.rank not in question["ranks"]:
            return None
        if question["about"] == "settings":
            return self._seen["settings"]
        named = self._compared()
        if question["about"] == "weights":
            return self._seen["weights"]
        if question["about"] == "causes":
            return {name: self._causes(name, named[name]) for name in question["names"]}
        tensor, (start, stop) = named[question["name"]].detach(), question["range"]
        if stop - start > MAX_VALUES:
            return fingerprint.block_digests(tensor, start, stop, blocks=256)
        values = tensor.reshape(-1)[start:stop].cpu()
        return (torch.view_as_real(values).flatten() if values.is_complex() else values).double().tolist()

    def _causes(self, name: str, tensor: Tensor) -> dict[str, Any]:
        state = tensors.optimizer_state(self.run.trainer, tensor)
        dense = tensor.layout is torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)
        return {
            "gradient": self._seen["gradients"].get(name),
            "origin": self._inventory.origin(tensor),
            "trained": tensor.requires_grad and self.run.count > 0,
            "state": fingerprint.combine(fingerprint.digests(state)) if state else None,
            "size": tensor.numel() if dense else 0,
        }

    def judge(self, point: str, records: list[Record]) -> Judgement:
        weights, settings = [r["weights"] for r in records], [r["settings"] for r in records]
        if not ranks.agree(settings) and "settings" not in self._told:
            tables = yield from _ask("settings", settings)
            if names := rules.differing(tables):
                self._told.add("settings")
                values = {rank: table[names[0]] for rank, table in tables.items()}
                yield rules.diverged_optimizer(names, rules.spread(values, settings))
        if not ranks.agree(weights) and "weights" not in self._told:
            yield from self._judge_weights(point, records, weights)
        diverged = "weights" in self._told and not ranks.agree(weights)
        if not diverged:
            self._equal_at = f"They were last known equal at step {self.run.trainer.global_step}."
            yield Passed(DivergedWeights)
        if point != points.SETUP:
            self._chart(ranks.odd_ranks(weights) if diverged else [])
            yield Passed(DivergedOptimizer)
        if all(record["gradients"] for record in records):
            yield Passed(UnsyncedGradients)

    def _judge_weights(self, point: str, records: list[Record], weights: list[str]) -> Judgement:
        tables = yield from _ask("weights", weights)
        if not (names := rules.differing(tables)):
            return  # some rank has a tensor more
        causes = yield from _ask("causes", weights, names=names[:1000])
        if unsynced := [name for name in names[:1000] if _stepped_alone([c[name] for c in causes.values()])]:
            yield rules.unsynced_gradients(unsynced, next(iter(causes.values()))[unsynced[0]]["origin"], weights)
        states = {rank: {name: c["state"] for name, c in table.items()} for rank, table in causes.items()}
        if not unsynced and "settings" not in self._told and (apart := rules.differing(states)):
            values = {rank: f"state with digest {table[apart[0]][:8]}" for rank, table in states.items()}
            yield rules.diverged_optimizer([f"the state of {n}" for n in apart], rules.spread(values, weights))
        first = next(iter(tables))
        pair = [first, next(rank for rank in tables if tables[rank][names[0]] != tables[first][names[0]])]
        gap = yield from _measure_gap(names[0], pair, min(causes[rank][names[0]]["size"] for rank in pair))
        if point != points.SETUP:
            self._told.add("weights")
            yield rules.diverged_weights(names, weights, gap, self._equal_at)
            return
        finding = rules.diverged_weights(names, weights, gap, "This stage would now copy rank 0's over the rest.")
        on_purpose = records[0]["reloaded"] and ranks.agree(weights[1:]) and not records[1]["reloaded"]
        yield (replace(finding, severity="info", consequence="Rank 0 alone loaded weights.") if on_purpose else finding)

    def _chart(self, odd: list[int]) -> None:
        audit = {"step": self.run.trainer.global_step, "odd": [list(span) for span in ranks.spans(odd)[:128]]}
        audits = [a for a in self.run.noted("weight_audits", []) if a["step"] != audit["step"] or a["odd"]]
        first = next((index for index, a in enumerate(audits) if a["odd"]), len(audits))
        if not audits or audits[-1]["step"] != audit["step"]:
            audits.append(audit)
        self.run.note("weight_audits", audits[max(0, first - KEPT_AUDITS) : first + KEPT_AUDITS])


def _ask(about: str, digests: list[str], **details: Any) -> Generator[Ask, Any, dict[int, Any]]:
    """Ask one rank of each kind, the majority first."""
    asked = [group[0] for group in ranks.groups(digests).values()][:MAX_KINDS]
    answers = yield Ask({"about": about, "ranks": asked, **details})
    return {rank: answers[rank] for rank in asked}


def _stepped_alone(causes: list[dict[str, Any]]) -> bool:
    gradients = [cause["gradient"] for cause in causes]
    if None not in gradients:
        return not ranks.agree(gradients)
    return all(cause["trained"] and cause["origin"] != "reducer" for cause in causes)


def _measure_gap(name: str, pair: list[int], size: int) -> Generator[Ask, Any, str]:
    """Narrow down to the first block that differs, and read that block alone."""
    start, stop = 0, size
    while size:
        answers = yield Ask({"about": "values", "ranks": pair, "name": name, "range": (start, stop)})
        ours, theirs = (answers[rank] for rank in pair)
        if stop - start <= MAX_VALUES:
            gaps = [abs(a - b) for a, b in zip(ours, theirs) if repr(a) != repr(b)]
            scope = "The first" if stop - start == size else "One block of the first"
            largest = max(gaps, key=lambda gap: math.inf if math.isnan(gap) else gap, default=0)
            return f"{scope} differs in {len(gaps):,} of its {len(ours):,} values, by up to {largest:.3g}."
        block = next((i for i, (a, b) in enumerate(zip(ours[1], theirs[1])) if a != b), 0)
        start, stop = start + block * ours[0], min(stop, start + (block + 1) * ours[0])
    return ""
