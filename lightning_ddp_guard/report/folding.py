"""Findings of one rule on many subjects, as one finding that lists them."""

from dataclasses import replace

from lightning_ddp_guard.core.finding import MAX_SENTENCE, Finding
from lightning_ddp_guard.core.rule import RULES
from lightning_ddp_guard.core.text import first_few

MAX_SUBJECTS = 200
_OTHERS = " The same holds for "


def belong_together(known: Finding, new: Finding) -> bool:
    alike = (known.rule, known.severity, known.repaired) == (new.rule, new.severity, new.repaired)
    return alike and new.rule in RULES and RULES[new.rule].folds


def folded(known: Finding, new: Finding) -> Finding | None:
    """The evidence and the line stay the first subject's. None where `new` adds nothing."""
    before = known.subjects or (known.subject,)
    subjects = tuple(dict.fromkeys((*before, *(new.subjects or (new.subject,)))))[:MAX_SUBJECTS]
    if subjects == before:
        return None
    if new.subjects == subjects:  # rank 0 has folded it
        return new
    lists = (first_few(subjects[1:], limit) for limit in range(len(subjects), 0, -1))
    messages = (f"{known.message.partition(_OTHERS)[0]}{_OTHERS}{names}." for names in lists)
    message = next((text for text in messages if len(text) <= MAX_SENTENCE), known.message)
    fix = f"{known.fix}. For the likes of {new.subject}: {new.fix}"
    keeps_its_fix = new.fix in known.fix or len(fix) > MAX_SENTENCE
    return replace(known, subjects=subjects, message=message, fix=known.fix if keeps_its_fix else fix)
