"""Asks every rank whether it trains on a sample of another's validation items."""

from typing import Any

from lightning_ddp_guard.checks.sampling import rules
from lightning_ddp_guard.checks.sampling.members import Members, members_drawn_by
from lightning_ddp_guard.checks.sampling.rules import SplitLeak
from lightning_ddp_guard.compat import loaders
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.runtime.check import EVALUATION_END, FIRST_BATCH, Ask, Check, Judgement, Passed

SAMPLED = 64


class SameSplit(Check):
    rules = (SplitLeak,)
    no_evidence = "there is no validation set whose items can be told apart"

    def attach(self) -> None:
        self._done = False
        self._trained: list[Members] = []
        self._samples: list[list[int]] = []

    def observe(self, point: str) -> list[Any] | None:
        trainer = self.run.trainer
        self._trained = []  # up to 8 MB each, and needed for one round
        if self._done or point not in (FIRST_BATCH, EVALUATION_END) or not self.run.count or trainer.overfit_batches:
            return None
        if not (validation := loaders.evaluation_loaders(trainer)):
            return None
        self._done = True
        self._trained = [found for loader in loaders.training_loaders(trainer) if (found := members_drawn_by(loader))]
        validated = [members_drawn_by(loader) for loader in validation]
        # Positions mean the same only in cuts of one dataset.
        usable = [m if m and self._trained and (m.by_content or m.named) else None for m in validated]
        self._samples = [m.sample(SAMPLED) if m else [] for m in usable]
        return [m and m.summary() for m in usable]

    def answer(self, question: dict[str, Any]) -> Any:
        if "owner" in question:
            return self._samples[question["loader"]] if question["owner"] == self.run.rank else None
        return max(members.holds(question["ids"]) for members in self._trained)

    def judge(self, point: str, records: list[list[Any]]) -> Judgement:
        for index, summaries in enumerate(zip(*records)):
            if not all(summaries):
                continue
            # Where some ranks agree, the odd one out is the one to ask about.
            owner = (
                ranks.odd_ranks([summary["items"] for summary in summaries])[0]
                if len({s["items"] for s in summaries}) > 1
                else 0
            )
            ids = (yield Ask({"owner": owner, "loader": index}))[owner]
            hits = yield Ask({"ids": ids})
            name = f"validation loader {index}"
            if max(hits) >= max(2, len(ids) / 8) and hits[owner] <= max(hits) / 4:
                yield rules.split_leak(
                    "error" if summaries[0]["by_content"] else "warning", name, owner, hits, len(ids)
                )
            elif min(hits):
                yield rules.split_leak("info", name, owner, hits, len(ids))
            else:
                yield Passed(SplitLeak)
