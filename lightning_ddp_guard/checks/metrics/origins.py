"""What a logged value is, told from the code that makes it. Its name proves nothing."""

import ast
import re

from lightning_ddp_guard.checks.metrics.judges.values import Nature
from lightning_ddp_guard.core.job import Job
from lightning_ddp_guard.core.line import Line
from lightning_ddp_guard.core.text import words_of
from lightning_ddp_guard.taps import source
from lightning_ddp_guard.taps.dataflow import Trace, Wanted
from lightning_ddp_guard.taps.source import Function

_METERS = re.compile(
    r"(time|perf_counter|monotonic|process_time)(_ns)?|default_timer|(utc)?now|total_seconds|(\w+_)?elapsed(_time)?"
    r"|(\w+_)?memory(_\w+)?|mem_get_info|getrusage|utilization|cpu_percent|power_draw|temperature"
)
_METER_WORDS = words_of("time timing sec secs seconds ms duration latency throughput speed fps mem memory")
_LIST = r"(?:(?:torch|np|numpy)\.(?:stack|cat|tensor|array)\()?(self\.\w+)\)?(?:\.float\(\))?"
_MEAN_OF_A_LIST = re.compile(
    rf"(?:float\()?(?:{_LIST}\.mean\(\)|\w+\.mean\({_LIST}\)|sum\((self\.\w+)\) / len\(\3\))\)?(?:\.item\(\))?"
)


def _logged_at(line: Line | None) -> tuple[Function, ast.expr] | None:
    if (call := source.call_at(line)) is None or (function := source.function_at(line)) is None:
        return None
    named = [keyword.value for keyword in call.keywords if keyword.arg in ("value", "dictionary")]
    values = [*call.args[source.name_of(call.func) == "log" :], *named]
    return (function, values[0]) if values else None


def _trace(job: Job, name: str, line: Line | None, wanted: Wanted) -> Trace | None:
    if (logged := _logged_at(line)) is None:
        return None
    owners = [
        o for o in (job.model, *job.helpers) if any(m.tree is logged[0].tree for m in source.methods(o, logged[0].name))
    ]
    return Trace(owners[:1], name, wanted).follow(*logged)


def nature_of(job: Job, name: str, line: Line | None) -> Nature:
    trace = _trace(job, name, line, lambda _, call: bool(_METERS.fullmatch(source.name_of(call.func))))
    # Only where the code shows nothing of the model or its data does the name grade the finding.
    if (trace and trace.found) or (not (trace and trace.data) and words_of(name) & _METER_WORDS):
        return "meter"
    return "mean" if _is_mean_of_steps(job, line) else ""


def _is_mean_of_steps(job: Job, line: Line | None) -> bool:
    """Whether it is the plain mean of a list that the steps append to."""
    if (logged := _logged_at(line)) is None:
        return False
    function, value = logged
    made = [
        n.value
        for n in function.nodes()
        if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == ast.unparse(value)
    ]
    if len(made) > 1 or not (found := _MEAN_OF_A_LIST.fullmatch(ast.unparse(made[0] if made else value))):
        return False
    attribute = next(filter(None, found.groups())).removeprefix("self.")
    steps = (m for owner in (job.model, *job.helpers) for m in source.methods(owner) if "epoch" not in m.name)
    return any(source.writes(call, attribute) for step in steps for call in step.calls("append", "extend"))


def made_global_at(job: Job, name: str, line: Line | None, collectives: set[Line]) -> Line | None:
    """The line of the collective whose result is all that a logged value is made of, if there is one."""
    issued = [other for other in collectives if other.callee not in ("log", "log_dict") and not other.starts_the_loop]
    found: list[Line] = []

    def issues_one(function: Function, call: ast.Call) -> bool:
        called = source.name_of(call.func)
        here = [
            o
            for o in issued
            if o.file == function.file and source.spans(call, o.number) and o.callee in (called, "wrapper")
        ]
        here = [o for o in here if o.callee == called or "reduce" in called or "gather" in called]
        is_own = isinstance(call.func, ast.Attribute) and source.name_of(call.func.value) == "self"  # it is followed
        found.extend(matches := here or [o for o in issued if o.function == called and not is_own])
        return bool(matches)

    trace = _trace(job, name, line, issues_one) if issued else None
    return found[0] if trace and trace.found and not (trace.data or trace.unknown) else None
