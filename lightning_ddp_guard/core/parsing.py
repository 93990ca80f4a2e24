"""Values as people type them, in Python, YAML or a variable. Each error names the option and the choices."""

import math
import re
from collections.abc import Iterable, Sequence

from lightning_ddp_guard.core.rule import RULES
from lightning_ddp_guard.core.text import suggest

YES = ("1", "true", "yes", "on")
NO = ("0", "false", "no", "off")
_SEPARATOR = re.compile(r"[,;\n](?![^\[\]]*\])")  # but not inside a glob's brackets
_DASHES = dict.fromkeys(range(0x2010, 0x2016), "-")  # what a word processor makes of a hyphen


def _bare(value: object) -> str:
    # Variables read from an env file keep their quotes.
    return str(value).strip().strip("\"'").strip()


def path(value: str) -> str:
    """Without the quotes or line end that an env file leaves."""
    text = value.strip()
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] and text[0] in "\"'" else text


def switch(value: object) -> bool | None:
    """True or False, or None where the value is neither."""
    word = _bare(value).lower()
    return True if word in YES else False if word in NO else None


def boolean(name: str, value: object) -> bool:
    if (answer := switch(value)) is None:
        raise ValueError(f"{name}={value!r} is not valid. {suggest(_bare(value).lower(), YES + NO)}")
    return answer


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    word = _bare(value).lower()
    if word not in choices:
        raise ValueError(f"{name}={value!r} is not valid. {suggest(word, choices)}")
    return word


def positive_number(name: str, value: object) -> float:
    try:
        number = float(_bare(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{name}={value!r} is not valid. It must be a number above 0, such as 0.5 or 1e3.")
    return number


def positive_integer(name: str, value: object) -> int:
    try:
        number = positive_number(name, value)
    except ValueError:
        number = math.nan
    if not number.is_integer():
        raise ValueError(f"{name}={value!r} is not valid. It must be a whole number, 1 or more.")
    return int(number)


def items(name: str, value: object) -> list[str]:
    """The entries of a list, or of one string in which commas, semicolons or spaces separate them."""
    if isinstance(value, str):
        text = _bare(value)
        text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        return [entry for piece in _SEPARATOR.split(text) for entry in _entries(_bare(piece))]
    if isinstance(value, Iterable) and not isinstance(value, dict):
        listed = list(value)
        if all(isinstance(entry, str) for entry in listed):
            return [w for e in listed for w in (_entries(e) if _has_one_glob(e) else items(name, e))]
    raise ValueError(f"{name}={value!r} is not valid. It must be a string or a list of strings.")


def _names_rule(word: str) -> bool:
    return word.partition(":")[0].translate(_DASHES).lower().replace("_", "-") in RULES


def _has_one_glob(entry: str) -> bool:
    """In a list, the glob of `rule:glob` may hold commas too."""
    head, colon, glob = entry.partition(":")
    return bool(colon) and _names_rule(head.strip()) and not any(map(_names_rule, re.split(r"[,;\s]", glob)[1:]))


def _entries(piece: str) -> list[str]:
    """A glob may hold spaces, as in `stalled-rank:rank 0`, so it runs on to the next rule id."""
    entries: list[str] = []
    for space, word in re.findall(r"(\s*)(\S+)", piece):
        in_glob = entries and ":" in entries[-1] and not _names_rule(word)
        if in_glob or (entries and word.startswith(":")):
            entries[-1] += space + word
        else:
            head, colon, glob = word.partition(":")
            entries.append((head.translate(_DASHES) if _names_rule(head) else head) + colon + glob)
    return entries
