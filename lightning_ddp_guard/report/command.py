"""`ddp-guard report`: one run in full, or every run under a folder."""

import argparse
import posixpath
import sys
from collections.abc import Sequence

from rich.text import Text

from lightning_ddp_guard.core.text import plural, printable, without_secrets
from lightning_ddp_guard.report import files, folder, html, terminal
from lightning_ddp_guard.report.folder import StoredRun

_CANNOT = 2


def run(arguments: argparse.Namespace) -> int:
    def say(message: str) -> None:
        for url in (arguments.path, arguments.output or ""):
            message = without_secrets(message, url)
        terminal.show(terminal.remark(printable(message)))

    try:
        stored = folder.runs_under(arguments.path)
    except Exception as error:  # each file system raises its own
        stored = [StoredRun("", True, None, str(error) or type(error).__name__)]
    for one in (one for one in stored if one.report is None):
        say(f"cannot read {_url(arguments.path, one.file)}: {one.fault}.")
    readable = [one for one in stored if one.report]
    terminal.show(*_texts(readable), file=sys.stdout)
    if readable and (arguments.html or arguments.output):
        target = arguments.output or _usual_page(arguments.path, stored)
        try:
            if any(files.same_file(_url(arguments.path, one.file), target) for one in stored):
                raise ValueError("that is the report itself")
            files.replace_file(target, html.render_runs(readable))
        except Exception as error:
            say(f"cannot write {target}: {error}.")
            return _CANNOT
        say(f"wrote {target}")
    latest = [one.report for one in stored if one.is_latest]
    findings = (finding for report in latest if report for finding in report.findings)
    return _CANNOT if None in latest else int(any(finding.at_least(arguments.fail_on) for finding in findings))


def _url(root: str, file: str) -> str:
    return files.inside(root, file) if file else root


def _usual_page(root: str, stored: Sequence[StoredRun]) -> str:
    first, *others = (one.file for one in stored if one.is_latest)
    if not first:
        return f"{root.removesuffix('.json')}.html"
    return files.inside(root, posixpath.join("" if others else posixpath.dirname(first), files.HTML_NAME))


def _texts(runs: Sequence[StoredRun]) -> list[Text]:
    reports = [(one, one.report) for one in runs if one.report]
    if len(reports) < 2:
        return [text for _, report in reports for text in terminal.report_text(report)]
    texts = []
    for one, report in reports:
        texts += [Text(printable(one.title), "bold"), *terminal.report_text(report, in_full=False), Text()]
    texts.append(
        terminal.remark(f"{plural(len(runs), 'run')}. The exit status follows those that are not earlier runs.")
    )
    return texts + [Text(printable(f"  {one.title}: {terminal.headline(report)}")) for one, report in reports]
