"""The steps after a checkpoint, in the unbroken run and in a resumed one."""

import math
from collections.abc import Iterator, Sequence

from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.line import Line, location
from lightning_ddp_guard.core.text import first_few
from lightning_ddp_guard.preflight.record.rehearsals import Continuation, Held
from lightning_ddp_guard.preflight.rules import ResumeMismatch

_MISSING = Held("")
_SAVE_IT = (
    "keep it in the checkpoint: as a buffer, in on_save_checkpoint and on_load_checkpoint, or in a callback's"
    " state_dict and load_state_dict"
)


def _differing(ours: dict[str, Held], theirs: dict[str, Held], *kinds: str) -> list[str]:
    return [
        name for name, held in ours.items() if held.kind in kinds and held.digest != theirs.get(name, _MISSING).digest
    ]


def lost(unbroken: Continuation, resumed: Continuation, *kinds: str) -> list[str]:
    """What is not as it was, before the first step."""
    return _differing(unbroken.before, resumed.before, *kinds)


def averages(unbroken: Continuation) -> set[str]:
    """Tensors that follow the weights step by step, as an EMA does."""
    return set(_differing(unbroken.before, unbroken.after, "like the weights"))


def departure(unbroken: Continuation, resumed: Continuation, is_exact: bool) -> str:
    """How the steps differ; empty where they do not. More than two ranks may add up gradients in another order."""
    if unbroken.rates != resumed.rates:
        ours, theirs = next(((a, b) for a, b in zip(unbroken.rates, resumed.rates) if a != b), (math.nan, math.nan))
        return f"the learning rate is {theirs:.6g} where the unbroken run has {ours:.6g}"
    for number, (ours, theirs) in enumerate(zip(unbroken.losses, resumed.losses)):
        if not math.isclose(ours, theirs, rel_tol=0 if is_exact or not number else 1e-5) and not math.isnan(ours):
            return f"the loss is {theirs:.8g} where the unbroken run has {ours:.8g}"
    kept = averages(unbroken) - set(lost(unbroken, resumed, "like the weights")) if is_exact else set()
    drifted = [name for name in _differing(unbroken.after, resumed.after, "like the weights") if name in kept]
    return f"{drifted[0]} goes another way" if drifted else ""


def _say(severity: Severity, subject: str, message: str, fix: str, line: Line | None = None) -> Finding:
    harm = "Every resume changes the run, and nothing says so." if severity == "warning" else ""
    return ResumeMismatch.finding(
        severity, subject, message, fix=fix, consequence=harm, stage="resume", location=location(line)
    )


def other_order(resumed: Continuation) -> Finding:
    message = "After a resume at the end of an epoch, the next one begins with other samples than in the unbroken run."
    fix = "take the order from a seed and the epoch alone, as set_epoch does, not from a generator or a counter"
    return _say("warning", "data order", message, fix, resumed.lines.get("order"))


def other_rate(resumed: Continuation, how: str) -> Finding:
    if resumed.on_plateau:
        message = f"Lightning steps a plateau scheduler after it has saved the checkpoint, so {how}."
        return _say("info", "learning rate", message, "nothing: one epoch's value is lost on each resume")
    fix = "return the scheduler from configure_optimizers, or work the learning rate out from self.global_step"
    return _say("warning", "learning rate", f"After a resume, {how}.", fix, resumed.lines.get("rates"))


def lost_state(names: Sequence[str], unbroken: Continuation, resumed: Continuation, how: str) -> Finding:
    before, after = unbroken.before[names[0]], resumed.before.get(names[0], _MISSING)
    values = f" It is {after.shown} where it was {before.shown}." if before.shown and after.shown else ""
    message = f"A resume does not bring back {first_few(list(names))}.{values}" + (f" Then {how}." if how else "")
    fix = _SAVE_IT if before.kind != "trained" else "do not set it anew in a hook that also runs after a resume"
    return _say("warning", names[0], message, fix, resumed.lines.get(names[0]))


def unexplained(how: str) -> Finding:
    message = f"After a resume, {how}. No state that could be read explains that."
    return _say("info", "loss", message, "look for an unseeded generator, a clock, or state in a closure")


def never_restored(unbroken: Continuation) -> Iterator[Finding]:
    if unbroken.draws:
        message = (
            "The step draws random numbers, and Lightning does not restore their streams. They were put back here."
        )
        yield _say(
            "info",
            "random streams",
            message,
            "nothing, unless runs must repeat to the bit: then seed by self.global_step",
        )
    if unbroken.replays_an_epoch:
        message = "With loader workers, Lightning draws a resumed epoch's order before it sets the epoch."
        yield _say("info", "data order", message, 'pass the guard fix=["repeated-epoch-order"]')
