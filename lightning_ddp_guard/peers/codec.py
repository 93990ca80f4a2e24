"""Typed values as JSON, never as pickles. The standard library writes it, because it keeps NaN and infinity."""

import json
from typing import TypeVar

import msgspec
import numpy as np

Value = TypeVar("Value")


def _simplified(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else float(value) if isinstance(value, float) else str(value)


def encode(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value, enc_hook=_simplified), separators=(",", ":"))


def decode(text: str | bytes, kind: type[Value]) -> Value:
    return msgspec.convert(json.loads(text), kind, str_keys=True)
