"""Terminal output. Everything is built as `Text`, so that no name is ever read as markup."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from rich.console import Console
from rich.text import Text

from lightning_ddp_guard.core.finding import Finding
from lightning_ddp_guard.core.text import first_few, plural, printable
from lightning_ddp_guard.report import run
from lightning_ddp_guard.report.document import Report

_COLOURS = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan"}


def show(*texts: Text, file: TextIO | None = None) -> None:
    """Print in one write, to standard error by default. A closed or full stream is not the job's problem."""
    stream = file or sys.stderr
    with suppress(OSError, ValueError):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(_rendered(texts, stream).encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


def _rendered(texts: Sequence[Text], stream: TextIO) -> str:
    console = Console(file=stream, soft_wrap=True, force_jupyter=False)
    if console.color_system is None:  # laying out thousands of findings takes seconds
        return "".join(f"{text.plain}\n" for text in texts)
    with console.capture() as captured:
        for text in texts:
            console.print(text)
    return captured.get()


def remark(message: str) -> Text:
    lines = "\n".join(printable(line) for line in message.split("\n"))
    return Text.assemble(("ddp-guard: ", "bold"), lines)


def place_of(finding: Finding) -> str:
    if finding.stage == "parity":
        return f"step {finding.step}"
    return finding.stage if finding.stage not in ("", "fit") else f"epoch {finding.epoch}, step {finding.step}"


def _title(finding: Finding) -> str:
    return printable(f"{finding.grade}[{finding.rule}]")


def finding_text(finding: Finding, effects: Sequence[Finding] = ()) -> Text:
    """What, evidence, consequence, fix. An effect gets a line under its cause, whose fix is the one to apply."""
    lines = [f"  --> {finding.location}"] if finding.location else []
    lines.append(f"  {finding.message}")
    labels = [f"rank {ranks}" if ranks.isdigit() else f"ranks {ranks}" for ranks in finding.ranks]
    width = max(map(len, labels), default=0)
    lines += [f"    {ranks:{width}}   {text}" for ranks, text in zip(labels, finding.ranks.values())]
    lines += [f"  {finding.consequence}"] if finding.consequence else []
    lines += map(_effect_line, effects)
    lines += [f"  fix: {finding.fix}"] if finding.fix else []
    silence = finding.at_least("warning") and finding.stage not in ("parity", "resume")
    meant = f'If this is intended: ignore=["{finding.rule}"]      ' if silence else ""
    lines.append(f"  {meant}more: ddp-guard explain {finding.rule}")
    return Text.assemble(
        "\n",
        (_title(finding), _COLOURS[finding.severity]),
        (printable(f" {finding.subject}"), "bold"),
        printable(f", {place_of(finding)}"),
        *(f"\n{printable(line)}" for line in lines),
    )


def _effect_line(effect: Finding) -> str:
    return f"  effect of {effect.caused_by}: {_title(effect)} {effect.subject}. {effect.message}"


def news_text(findings: Sequence[Finding]) -> list[Text]:
    """New findings as a running job prints them: the first of each rule in full, the others by name."""
    texts, by_rule = [], dict[tuple[str, bool], list[Finding]]()
    for finding in findings:
        by_rule.setdefault((finding.rule, finding.repaired), []).append(finding)
    for first, *others in by_rule.values():
        texts.append(Text(printable(_effect_line(first))) if first.caused_by else finding_text(first))
        if others:
            texts.append(Text(printable(f"  the same for: {', '.join(f.subject for f in others)}")))
    return texts


def grown_text(finding: Finding, subjects_before: Sequence[str]) -> Text:
    """For a finding that was printed before it took in more subjects."""
    added = first_few(finding.subjects[max(len(subjects_before), 1) :], limit=20)
    return Text.assemble((_title(finding), _COLOURS[finding.severity]), printable(f" also holds for {added}"))


def tally(report: Report) -> str:
    checks, found = report.status_counts(), report.severity_counts()
    kinds = [
        plural(found[severity], noun)
        for severity, noun in (("error", "error"), ("warning", "warning"), ("info", "note"))
        if found[severity]
    ]
    fired = f"{checks['fired']} fired" + (f" ({', '.join(kinds)})" if kinds else "")
    crashed = f", {checks['crashed']} crashed" if checks["crashed"] else ""
    return f"{plural(checks['passed'], 'check')} passed, {fired}, {checks['skipped']} skipped{crashed}"


def headline(report: Report) -> str:
    return f"{run.status_of(report)}; {plural(report.world_size, 'rank')}; {tally(report)}"


def unmatched_ignores(report: Report) -> list[str]:
    entries = report.sections.get("unmatched_ignores")
    return [f"note: ignore={entry!r} matched nothing." for entry in entries] if isinstance(entries, list) else []


def report_text(report: Report, in_full: bool = True) -> list[Text]:
    """`in_full`: with the rules that were not checked."""
    checkpoint = report.sections.get("run", {}).get("checkpoint")
    lines = [headline(report), run.identity_of(report), f"checkpoint: {checkpoint}" if checkpoint else ""]
    texts = [remark(printable(line)) for line in (*lines, *unmatched_ignores(report)) if line]
    if isinstance(ended := report.sections.get("exception"), dict):
        texts.append(remark(f"rank {ended.get('rank')} raised {ended.get('type')} at {ended.get('where')}"))
    if isinstance(parity := report.sections.get("parity"), dict):
        texts.append(remark(f"parity: {parity.get('verdict')}"))
    texts += [finding_text(cause, effects) for cause, effects in report.stories()]
    listed = ("skipped", "crashed") if in_full else ("crashed",)
    if unchecked := {rule: check for rule, check in report.checks.items() if check["status"] in listed}:
        texts.append(Text("\nnot checked:", "bold"))
        texts += [Text(printable(f"  {r}: {c['status']}, {c['reason']}")) for r, c in unchecked.items()]
    return texts
