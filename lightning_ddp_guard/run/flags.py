"""The guard's options as flags, which `run` and `check` share."""

import argparse
from collections.abc import Mapping
from typing import NamedTuple

from lightning_ddp_guard.checks import catalog, defaults  # noqa: F401  (the options name rules)
from lightning_ddp_guard.checks.scaling.reference import Reference
from lightning_ddp_guard.core import config, options
from lightning_ddp_guard.report import terminal

_FLAGS = {
    "report_dir": ("FOLDER", "where the report goes; by default ddp_guard/ in the working folder"),
    "fail_on": ("SEVERITY", "the least severity that stops the job: error (the default), warning or never"),
    "ignore": ("RULES", "rule ids, or rule:glob, to leave out; may be repeated"),
    "fix": ("RULES", "make these repairs, or all safe ones; under a Lightning Trainer only"),
    "every_n_steps": ("N", "batches between audits; by default 100"),
    "hang_timeout": ("SECONDS", "without progress, before a hang is diagnosed; by default 120"),
    "on_hang": ("ACTION", "for a stalled rank: report (the default) or abort"),
    "reference_lr": ("RATE", "the peak learning rate that worked; with commas, one for each optimizer"),
    "reference_batch_size": ("N", "the global batch that it worked at"),
}
_LISTS = ("ignore", "fix")


class Flags(NamedTuple):
    typed: dict[str, str]
    given: dict[str, object]  # parsed, without the reference
    reference: Reference | None


def add(parser: argparse.ArgumentParser, meanings: Mapping[str, str] | None = None) -> None:
    """`meanings` replace the usual help."""
    for name, (value, meaning) in _FLAGS.items():
        flags, meaning = (f"--{name.replace('_', '-')}", f"--{name}"), (meanings or {}).get(name, meaning)
        nargs, alone = ("?", "1") if name == "fix" else (None, None)
        parser.add_argument(flags[0], action="append", nargs=nargs, const=alone, metavar=value, help=meaning)
        if flags[0] != flags[1]:
            parser.add_argument(flags[1], action="append", help=argparse.SUPPRESS)


def parse(arguments: argparse.Namespace) -> Flags:
    """Checked here, so that a typo fails before any rank has started."""
    listed = {name: values for name in _FLAGS if (values := getattr(arguments, name))}
    typed = {name: ",".join(values) if name in _LISTS else values[-1] for name, values in listed.items()}
    rates = typed.get("reference_lr")
    reference = defaults.reference(rates and rates.replace(",", " ").split(), typed.get("reference_batch_size"))
    given = options.parse_given(**{name: text for name, text in typed.items() if not name.startswith("reference")})
    defaults.by_family(reference)
    for warning in config.misspelt_variables():
        terminal.show(terminal.remark(warning))
    return Flags(typed, given, reference)
