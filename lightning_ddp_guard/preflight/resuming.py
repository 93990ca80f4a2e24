"""The third question: does a resumed run continue as the unbroken one does?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.preflight.compare import resumes
from lightning_ddp_guard.preflight.compare.answers import Answer
from lightning_ddp_guard.preflight.experiment import Progress
from lightning_ddp_guard.preflight.launch.failures import CouldNotRun
from lightning_ddp_guard.preflight.launch.launcher import Launcher
from lightning_ddp_guard.preflight.record.rehearsals import Continuation, Rehearsal, Rehearsed
from lightning_ddp_guard.preflight.rules import ResumeMismatch

MAX_TRIALS = 4


def ask(launcher: Launcher, rehearsal: Rehearsal, unbroken: Sequence[Rehearsed], progress: Progress) -> Answer:
    continuations = [rank.continuation for rank in unbroken if rank.continuation]
    if not unbroken[0].has_trainer:
        return _skipped("only a Lightning Trainer's checkpoints can be driven")
    if len(continuations) < launcher.ranks:
        return _skipped("the job did not get to a second epoch")
    resume = _Resume(launcher, replace(rehearsal, unbroken=continuations), progress)
    try:
        findings = list(resume.findings(order_counts=not unbroken[0].epochs_are_made_up))
    except CouldNotRun as error:
        return _skipped(str(error).partition("\n")[0].removesuffix("."))
    loud = [finding for finding in findings if finding.at_least("warning")]
    said = f"departs from the unbroken run at {loud[0].subject}" if loud else "continues as the unbroken run does"
    said = "departs, for no cause that was found" if not loud and any(f.subject == "loss" for f in findings) else said
    return Answer(said, findings, [(ResumeMismatch.id, "passed", "")])


def _skipped(reason: str) -> Answer:
    return Answer(f"skipped: {reason}", marks=[(ResumeMismatch.id, "skipped", reason)])


class _Resume:
    def __init__(self, launcher: Launcher, rehearsal: Rehearsal, progress: Progress) -> None:
        self._launcher, self._rehearsal, self._progress = launcher, rehearsal, progress
        self._unbroken = rehearsal.unbroken[0]

    def _run(self, put_back: Sequence[str] = ()) -> Continuation:
        self._progress("resuming from a checkpoint" + ", with some state put back" * bool(put_back))
        ranks = self._launcher.rehearse(replace(self._rehearsal, put_back=frozenset(put_back)))
        if failure := next((rank.failure for rank in ranks if rank.failure), None):
            raise CouldNotRun(f"the resumed run {failure.summary}")
        if ranks[0].continuation is None:
            raise CouldNotRun("the resumed run " + ("hung" if ranks[0].hung else "took no step"))
        return ranks[0].continuation

    def _departure(self, resumed: Continuation) -> str:
        return resumes.departure(self._unbroken, resumed, is_exact=self._launcher.ranks == 2)

    def findings(self, order_counts: bool) -> Iterator[Finding]:
        unbroken, resumed = self._unbroken, self._run()
        how = self._departure(resumed)
        lost_averages = [
            name for name in resumes.lost(unbroken, resumed, "like the weights") if name in resumes.averages(unbroken)
        ]
        if order_counts and any(resumed.order.get(loader, start) != start for loader, start in unbroken.order.items()):
            yield resumes.other_order(resumed)
        if how and (trained := resumes.lost(unbroken, resumed, "trained")):
            yield resumes.lost_state(trained, unbroken, resumed, how)
        elif how and (causes := self._causes(resumes.lost(unbroken, resumed, "other", "like the weights"))):
            yield resumes.lost_state(causes, unbroken, resumed, how)
        elif unbroken.rates != resumed.rates:
            yield resumes.other_rate(resumed, how)
        elif lost_averages:
            yield resumes.lost_state(lost_averages, unbroken, resumed, how)
        elif how:
            yield resumes.unexplained(how)
        yield from resumes.never_restored(unbroken)

    def _causes(self, suspects: Sequence[str]) -> Sequence[str]:
        """Many a value differs and does no harm, such as a timer. A cause is what ends the departure once put back."""
        suspects = [name for name in suspects if self._unbroken.before[name].can_be_put_back]
        if not suspects or self._departure(self._run(suspects)):
            return ()
        cleared: list[str] = []  # put back in every later trial
        for _ in range(MAX_TRIALS):
            if len(suspects) == 1:
                break
            first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            if self._departure(self._run([*cleared, *second])):
                suspects, cleared = first, [*cleared, *second]
            else:
                suspects = second
        return suspects
