"""The `ddp-guard` command."""

import argparse
import re
import sys
import textwrap
from collections.abc import Sequence

from rich.text import Text

from lightning_ddp_guard.checks import catalog
from lightning_ddp_guard.core.rule import RULES, rule_named
from lightning_ddp_guard.preflight import command as preflight
from lightning_ddp_guard.report import rules_page, terminal
from lightning_ddp_guard.run import command as run


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"ddp-guard {version('lightning-ddp-guard')}")
        parser.exit()


def _rules(arguments: argparse.Namespace) -> int:
    if arguments.markdown:
        sys.stdout.write(rules_page.markdown())
        return 0
    lines = []
    for family in dict.fromkeys([*catalog.FAMILY_PACKAGES, "parity"]):
        lines.append(Text(family, "bold"))
        for rule in RULES.values():
            if rule.family == family:
                lines.append(Text(f"  {rule.id:28}{'R' if rule.repairable else ' '}  {rule.summary()}"))
    lines.append(Text("\nR: has a repair (fix=...). More: ddp-guard explain RULE"))
    terminal.show(*lines, file=sys.stdout)
    return 0


def _for_a_terminal(markdown: str) -> str:
    return re.sub(r"(?s)```python\n(.*?)\n```", lambda code: textwrap.indent(code[1], "    "), markdown)


def _explain(arguments: argparse.Namespace) -> int:
    try:
        rule = rule_named(arguments.rule)
    except ValueError as error:
        terminal.show(terminal.remark(str(error)))
        return 2
    title = Text(f"{rule.id} ({rule.family})\n", "bold")
    terminal.show(title, Text(_for_a_terminal(rule.page())), file=sys.stdout)
    return 0


def _report(arguments: argparse.Namespace) -> int:
    from lightning_ddp_guard.report import command  # no other command should wait for fsspec

    return command.run(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ddp-guard", description="Find the silent faults of multi-GPU jobs.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    check = commands.add_parser("check", help="prove a GPU script right on this machine's CPU, in a minute")
    preflight.add_check_arguments(check)
    check.set_defaults(run=preflight.check)
    watch = commands.add_parser("run", help="watch any job, with no change to its script")
    run.add_arguments(watch)
    watch.set_defaults(run=run.run)
    compare = commands.add_parser("parity", help="check that N ranks compute what one process would")
    preflight.add_parity_arguments(compare)
    compare.set_defaults(run=preflight.parity)
    rules = commands.add_parser("rules", help="list the rules")
    rules.add_argument("--markdown", action="store_true", help="print the whole reference page")
    rules.set_defaults(run=_rules)
    explain = commands.add_parser("explain", help="say what a rule measures and how to fix what it finds")
    explain.add_argument("rule", metavar="RULE")
    explain.set_defaults(run=_explain)
    report = commands.add_parser("report", help="sum up the runs under a folder; exit 1 if a latest one has an error")
    report.add_argument("path", metavar="PATH", help="a report, or a folder with any number of runs below it")
    report.add_argument("--html", action="store_true", help="also write the HTML page beside the JSON")
    report.add_argument("-o", "--output", metavar="FILE", help="write the HTML page here")
    report.add_argument("--fail-on", type=str.lower, choices=["error", "warning"], default="error", help="what exits 1")
    report.epilog = "Exit status, by the latest run in each report folder: 1 if one holds an error, 2 if unreadable."
    report.set_defaults(run=_report)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    return int(arguments.run(arguments))


if __name__ == "__main__":
    sys.exit(main())
