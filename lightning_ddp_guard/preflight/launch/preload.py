"""Importing once, ahead of the forks, the large libraries that every run of a script would import again."""

import importlib
import itertools
import os
import re
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from lightning_ddp_guard.preflight.launch.options import UserScript

_LARGE = {"torchvision", "timm", "transformers", "accelerate", "datasets", "sklearn", "pandas", "scipy", "lightly"}
_IMPORT = re.compile(r"^\s*(?:from|import) +([\w.]+)", re.MULTILINE)
_BEHIND_LAZY_NAMES = {"transformers": "transformers.trainer"}
_MAX_FILES = 32


def _libraries_of(script: Path) -> set[str]:
    """What it imports, and what its neighbours do that it imports."""
    todo, read, found = [script], set[Path](), set[str]()
    while todo and len(read) < _MAX_FILES:
        read.add(file := todo.pop())
        for name in _IMPORT.findall(file.read_text(errors="replace")):
            own = script.parent / f"{name.replace('.', '/')}.py"
            todo += [own] if own not in read and own.is_file() else []
            found.add(name)
    shadowed = {top for top in _LARGE for own in (f"{top}.py", f"{top}/__init__.py") if (script.parent / own).exists()}
    return {name for name in found if name.partition(".")[0] in _LARGE - shadowed}


def preload(script: UserScript, scratch: Path) -> None:
    is_file = isinstance(script.target, str) and not script.is_module
    names = sorted(_libraries_of(Path(str(script.target)).resolve())) if is_file else []
    # Optimizers import dynamo, which makes a folder for its cache.
    with patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(scratch / "compiled")):
        for name in itertools.chain(["torch._dynamo"], names, filter(None, map(_BEHIND_LAZY_NAMES.get, names))):
            with suppress(Exception):  # the script will meet that error itself
                importlib.import_module(name)
