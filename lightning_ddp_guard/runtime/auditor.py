"""Runs the checks: hands them events, has rank 0 judge their records, and contains their crashes."""

import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_ddp_guard.compat import process_group
from lightning_ddp_guard.compat.patches import Unavailable
from lightning_ddp_guard.core.finding import DDPGuardError, Finding
from lightning_ddp_guard.core.text import shorten
from lightning_ddp_guard.runtime.check import BATCH, Alarm, Ask, Check, Judgement, Passed, Skipped, Tell
from lightning_ddp_guard.runtime.ledger import Ledger, stamped
from lightning_ddp_guard.runtime.pulse import Pulse
from lightning_ddp_guard.runtime.run import Run
from lightning_ddp_guard.runtime.team import Alone, GuardTimeout, Team


class Auditor:
    def __init__(self, run: Run, ledger: Ledger, team: Alone | Team) -> None:
        self.run, self.ledger, self.team = run, ledger, team
        self.checks: dict[str, Check] = {}
        self.announcements: dict[tuple[str, str], Finding] = {}
        self._announced = 0
        self._everyone: dict[str, Check] = {}
        self._failures: dict[str, tuple[str, str]] = {}  # on this rank, not yet known to the others
        self._listeners: dict[tuple[str, bool], list[tuple[Check, Callable[..., Any]]]] = {}
        self._open: dict[str, Judgement] = {}  # on rank 0: judgements that await answers
        self._findings: list[Finding] = []

    def enlist(self, checks: list[Check]) -> None:
        self._everyone = {type(check).__name__: check for check in checks}
        self.checks = dict(self._everyone)
        self._listeners = {}

    def listeners(self, event: str) -> list[tuple[Check, Callable[..., Any]]]:
        watching = self.run.watching
        if (found := self._listeners.get((event, watching))) is None:
            found = self._listeners[event, watching] = [
                (check, getattr(check, event))
                for check in list(self.checks.values())
                if getattr(type(check), event) is not getattr(Check, event) and (watching or event not in check.sparse)
            ]
        return found

    def make_sparse(self, check: Check, *events: str) -> None:
        check.sparse, self._listeners = (*check.sparse, *events), {}

    def dispatch(self, event: str, *args: Any) -> None:
        for check, method in self.listeners(event):
            try:
                method(*args)
            except Exception as error:
                self._contain(check, error)

    def call(self, check: Check, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if type(check).__name__ not in self.checks:
            return None
        with self.run.meter:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self._contain(check, error)
        return None

    def triage(self, check: Check, pulses: dict[int, Pulse]) -> list[Alarm]:
        """On the watchdog's thread, so outside the meter."""
        try:
            return list(check.triage(pulses))
        except Exception as error:
            self._contain(check, error)
            return []

    def _contain(self, check: Check, error: Exception) -> None:
        if isinstance(error, DDPGuardError | GuardTimeout) or process_group.is_broken_connection(error):
            raise error
        if isinstance(error, Unavailable):
            failure = "skipped", str(error)
        else:
            # The message could quote a sample, so the report gets the place alone.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{frame.filename.rpartition('lightning_ddp_guard/')[2]}:{frame.lineno}"
            failure = "crashed", shorten(f"{type(error).__name__} on rank {self.run.rank}, at {place}", 200)
        self._failures[type(check).__name__] = failure
        self._dismiss(type(check).__name__)

    def _dismiss(self, name: str) -> None:
        self.checks.pop(name, None)
        self._listeners = {}

    def audit(self, point: str, closing: bool = False) -> None:
        """Observe, compare and, where a finding reaches `fail_on`, raise on every rank."""
        if not self.team.can_meet(point):
            return
        began = time.perf_counter()
        records = {check: self.call(check, observe, point) for check, observe in self.listeners("observe")}
        self.meet(point, records, closing, began)

    def meet(self, point: str, records: dict[Check, Any], closing: bool = False, began: float | None = None) -> bool:
        """`closing` says that no collective need follow, so that a wait without end is given up."""
        began = began or time.perf_counter()
        answering = False
        while True:
            announcements = list(self.announcements.values())[self._announced :]
            envelope = {
                "records": {type(c).__name__: record for c, record in records.items() if record is not None},
                "failures": self._failures,
                "announced": [finding.to_dict() for finding in announcements],
                "cost": self.run.meter.last_audit,
            }
            verdict = self.team.meet(point, envelope, partial(self._judge, point, answering), closing)
            if verdict is None:
                return False
            self._announced += len(announcements)
            self._failures = {n: f for n, f in self._failures.items() if n not in verdict["dismissed"]}
            self.run.meter.last_audit = "", 0.0
            self._adopt(verdict)
            if not verdict["asks"]:
                self.run.meter.audits += point == BATCH
                self.run.meter.last_audit = point, time.perf_counter() - began
                return True
            asked = [(self._everyone[name], question) for name, question in verdict["asks"].items()]
            records = {check: [self.call(check, check.answer, question)] for check, question in asked}
            answering = True

    def _adopt(self, verdict: dict[str, Any]) -> None:
        if self.run.rank != 0:
            self.ledger.enter(map(Finding.from_dict, verdict["findings"]), verdict["marks"])
        for name in verdict["dismissed"]:
            self._dismiss(name)
        self.run.schedule.agree_on(verdict["interval"], self.run.count)
        for name, message in verdict["tells"]:
            self.call(self._everyone[name], self._everyone[name].hear, message)
        if verdict["fatal"]:
            fatal = [Finding.from_dict(finding) for finding in verdict["fatal"]]
            if self.run.rank != 0:
                self.ledger.record_stop(fatal)
            raise DDPGuardError(fatal)

    def _judge(self, point: str, answering: bool, envelopes: list[dict[str, Any]]) -> dict[str, Any]:
        """On rank 0. The report is on disk before any rank hears the verdict."""
        run = self.run
        run.meter.settle([envelope["cost"] for envelope in envelopes])
        verdict: dict[str, Any] = {"marks": [], "tells": [], "asks": {}, "findings": [], "fatal": []}
        failures = {name: failure for e in envelopes for name, failure in e["failures"].items()}
        if not answering:
            self._open = {}
        announced = {(f["rule"], f["subject"]): f for e in envelopes for f in e["announced"]}
        self._findings += [Finding.from_dict(finding) for finding in announced.values()]
        for name, check in list(self.checks.items()):
            records = [envelope["records"].get(name) for envelope in envelopes]
            if name not in failures and all(record is not None for record in records):
                self.call(check, self._advance, check, point, records, verdict)
        failures |= self._failures
        for name, (status, reason) in failures.items():
            verdict["asks"].pop(name, None)
            verdict["marks"] += [(rule.id, status, reason) for rule in self._everyone[name].rules]
            if status == "crashed":
                rules = ", ".join(rule.id for rule in self._everyone[name].rules)
                self.ledger.say(f"a check crashed ({reason}) and is off: {rules}. The job goes on.")
        verdict["dismissed"] = list(failures)
        # Findings wait for the last answer, so that a cause is told before its effects.
        self._conclude([] if verdict["asks"] else self._findings, verdict)
        stretch = point == BATCH and not answering
        verdict["interval"] = run.meter.fitting_interval(run.schedule, run.count) if stretch else run.schedule.interval
        return verdict

    def _advance(self, check: Check, point: str, records: list[Any], verdict: dict[str, Any]) -> None:
        name = type(check).__name__
        judgement, reply = self._open.pop(name, None), None
        if judgement is None:
            judgement = check.judge(point, records)
        else:
            reply = [record[0] for record in records]
        while True:
            try:
                outcome, reply = judgement.send(reply), None
            except StopIteration:
                return
            if isinstance(outcome, Ask):
                self._open[name], verdict["asks"][name] = judgement, outcome.question
                return
            if isinstance(outcome, Tell):
                verdict["tells"].append((name, outcome.message))
            elif isinstance(outcome, Passed | Skipped):
                mark = outcome.rule.id, "passed" if isinstance(outcome, Passed) else "skipped", outcome.reason
                if not check.options.ignores(outcome.rule.id):
                    verdict["marks"].append(mark)
            else:
                self._findings.append(outcome)

    def _conclude(self, findings: list[Finding], verdict: dict[str, Any]) -> None:
        options = {rule.id: check.options for check in self._everyone.values() for rule in check.rules}
        heeded = [f for f in findings if not options[f.rule].ignores(f.rule, f.subject)]
        verdict["marks"] += [(f.rule, "skipped", "what it found is ignored") for f in findings if f not in heeded]
        findings.clear()
        causes_first = sorted(heeded, key=lambda finding: sum(finding.rule in f.explains for f in heeded))
        heeded = [stamped(finding, self.run.trainer, self.run.stage) for finding in causes_first]
        known = self.ledger.report.checks
        verdict["marks"] = [m for m in verdict["marks"] if known.get(m[0]) != {"status": m[1], "reason": m[2]}]
        verdict["findings"] = [f.to_dict() for f in self.ledger.enter(heeded, verdict["marks"])]
        if fatal := [finding for finding in heeded if options[finding.rule].fails(finding)][:10]:
            self.ledger.record_stop(fatal)
            verdict["fatal"] = [finding.to_dict() for finding in fatal]
