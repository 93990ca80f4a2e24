"""Wording helpers, and the treatment of text that came from the user."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from urllib.parse import quote, unquote

_SECRET_WORDS = {"key", "apikey", "token", "secret", "password", "passwd", "pwd", "pin", "auth"}
_SECRET_STEMS = ("secret", "passw", "credential", "apikey", "authoriz", "passphrase")
_PASSWORD, _QUERY = re.compile(r"://[^/:]*:(.*?)@[^@]*?(?=::|$)"), re.compile(r"://[^?]*\?([^/]*=.*)")


def printable(text: str) -> str:
    """Escape control and direction characters, so that a name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(
        char.encode("unicode_escape").decode() if unicodedata.category(char) in ("Cc", "Cf", "Cs") else char
        for char in text
    )


def without_secrets(text: str, url: str) -> str:
    """Masks the password and the query of `url`, wherever the text quotes them."""
    for secret in filter(None, (*_PASSWORD.findall(url), *_QUERY.findall(url))):
        for form in (secret, unquote(secret), quote(secret, safe="")):
            text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", "***", text)
    return text


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def words_of(name: str) -> set[str]:
    """The lower-case words of `val/meanF1_score` and the like."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return {*re.findall(r"[a-z0-9]+", spaced.lower()), *re.findall(r"[a-z0-9]+", name.lower())}


def looks_secret(name: str) -> bool:
    return bool(words_of(name) & _SECRET_WORDS) or any(stem in name.lower() for stem in _SECRET_STEMS)


def plural(count: float, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("tch", "ss")) else "s"
    return f"{count:,.10g} {noun}{ending}"


def first_few(names: Sequence[str], limit: int = 3, count: int | None = None) -> str:
    """`count` is the number of all names, where only the first are given."""
    shown, more = ", ".join(shorten(name, 80) for name in names[:limit]), (count or len(names)) - limit
    return f"{shown} and {more:,} more" if more > 0 else shown


def suggest(given: str, choices: Iterable[str]) -> str:
    """The nearest valid choice, and all of them."""
    valid = sorted(choices)
    nearest = difflib.get_close_matches(given, valid, n=1, cutoff=0.4)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Valid choices: {', '.join(valid)}."
