"""Reads the pulses for a job that has stopped moving."""

from collections.abc import Iterable

from lightning_ddp_guard.checks.hangs import rules
from lightning_ddp_guard.checks.hangs.rules import CollectiveMismatch, StalledRank
from lightning_ddp_guard.runtime.check import EVALUATION_END, FIT_END, Alarm, Check, Judgement, Passed
from lightning_ddp_guard.runtime.pulse import Pulse


class NoHang(Check):
    rules = (CollectiveMismatch, StalledRank)
    no_evidence = "the stage did not reach its last audit"
    stages = ("fit", "validate", "test", "predict")

    def observe(self, point: str) -> bool | None:
        return point == (FIT_END if self.run.stage == "fit" else EVALUATION_END) or None

    def judge(self, point: str, records: list[bool]) -> Judgement:
        yield from map(Passed, self.rules)

    def triage(self, pulses: dict[int, Pulse]) -> Iterable[Alarm]:
        timeout = self.options.hang_timeout
        brief = min(timeout, max(1.5, len(pulses) / 128))
        alarm = rules.diagnose(pulses, timeout, brief, abort=self.options.on_hang == "abort")
        return [alarm] if alarm else []
