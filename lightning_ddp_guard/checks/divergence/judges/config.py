"""Whether the ranks were set up alike."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from lightning_ddp_guard.checks.divergence import rules
from lightning_ddp_guard.checks.divergence.judges.tables import differ_by_rounding, differing, for_every_rank
from lightning_ddp_guard.checks.divergence.rules import MismatchedConfig
from lightning_ddp_guard.core import ranks
from lightning_ddp_guard.core.finding import Finding, Severity
from lightning_ddp_guard.core.judge import Outcomes, Settings, judges
from lightning_ddp_guard.core.record import Question, Record
from lightning_ddp_guard.core.text import words_of

HIDDEN = "#"  # marks the digest of a text or a secret
Table = Mapping[str, str]
_LOCAL_WORDS = {"rank", "seed", "gpu", "gpus", "device", "node", "worker", "workers", "port", "pid", "time"}
_LOCAL_WORDS |= {"timestamp", "id", "idx", "shard", "threads", "cpus"}


class Setup(Record):
    digests: Mapping[str, str]  # of each table
    tables: Mapping[str, Table] | None = None  # in answer to `ListSetup`


class ListSetup(Question):
    ranks: Mapping[str, Sequence[int]]  # by table


@judges(Setup, MismatchedConfig)
def judge_setup(records: Sequence[Setup], settings: Settings) -> Outcomes:
    columns = {what: [record.digests[what] for record in records] for what in records[0].digests}
    asked = {what: ranks.one_of_each(digests) for what, digests in columns.items() if not ranks.agree(digests)}
    if asked and records[0].tables is None:
        yield ListSetup(asked)
        return
    for what, chosen in asked.items():
        tables = {rank: (records[rank].tables or {})[what] for rank in chosen}
        if what == "tensors":
            yield _tensors_differ(tables, columns[what])
        else:
            yield from _values_differ(what, tables, columns[what], settings)


def _tensors_differ(tables: Mapping[int, Table], digests: Sequence[str]) -> Finding:
    rows = next(row for row in zip_longest(*(table.items() for table in tables.values())) if not ranks.agree(row))
    values = {rank: " ".join(row or ["nothing"]) + " at this place" for rank, row in zip(tables, rows)}
    names = list(dict.fromkeys(row[0] for row in rows if row))
    return rules.mismatched_config("error", "tensors", names, for_every_rank(values, digests))


def _values_differ(what: str, tables: Mapping[int, Table], digests: Sequence[str], settings: Settings) -> Outcomes:
    by_severity: dict[Severity, list[str]] = {}
    for name in differing(tables):
        shown = [table[name] for table in tables.values()]
        if settings.considers(MismatchedConfig, name) and not differ_by_rounding(shown):
            by_severity.setdefault(_severity(what, name, shown[0]), []).append(name)
    for severity, names in by_severity.items():
        values = {rank: _masked(table[names[0]], rank) for rank, table in tables.items()}
        yield rules.mismatched_config(severity, what, names, for_every_rank(values, digests))


def _masked(shown: str, rank: int) -> str:
    return f"({ranks.named([rank])}'s value, hidden)" if shown.startswith(HIDDEN) else shown


def _severity(what: str, name: str, shown: str) -> Severity:
    if what == "Trainer settings":
        return "error"
    local = shown.startswith(HIDDEN) or words_of(name) & _LOCAL_WORDS
    return "info" if what == "hyperparameters" and local else "warning"
