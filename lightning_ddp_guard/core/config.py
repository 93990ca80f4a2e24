"""Where an option comes from when no argument gives it: its variable, or else `[tool.ddp-guard]`."""

import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from lightning_ddp_guard.core.text import suggest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

WITH_A_VARIABLE = (
    *("fail_on", "ignore", "fix", "report_dir", "every_n_steps", "hang_timeout", "on_hang"),
    *("reference_lr", "reference_batch_size"),
)
KEYS = (*WITH_A_VARIABLE, "rule", "require", "min_batch_size", "queues")
RUN_PREFIX = "DDP_GUARD_RUN_"  # of what `ddp-guard run` tells its ranks
FOLDER_VARIABLE = f"{RUN_PREFIX}FOLDER"  # where it was started; a rank may change its working folder
MARKER_VARIABLE = f"{RUN_PREFIX}MARKER"  # a file that tells it that a rank was watched
_TABLES = ("ddp_guard", "lightning_ddp_guard")


class Found(NamedTuple):
    source: str  # as an error names it
    value: object


def variable_of(name: str) -> str:
    return f"DDP_GUARD_{name.upper()}"


def read() -> dict[str, Found]:
    variables = {name: Found(variable_of(name), os.environ.get(variable_of(name), "")) for name in WITH_A_VARIABLE}
    return {**_in_the_project(), **{name: found for name, found in variables.items() if str(found.value).strip()}}


def misspelt_variables() -> list[str]:
    """A warning for each. They fail no job, since another tool may own one."""
    valid = list(map(variable_of, WITH_A_VARIABLE))
    ours = (name for name in sorted(os.environ) if _clean(name).replace("_", "").startswith("ddpguard"))
    unknown = (name for name in ours if name not in (*valid, "DDP_GUARD") and not name.startswith(RUN_PREFIX))
    return [f"warning: the variable {name} has no effect. {suggest(name.upper(), valid)}" for name in unknown]


def _clean(key: str) -> str:
    return "_".join(key.lower().replace("-", " ").split())


def _in_the_project() -> Mapping[str, Found]:
    try:
        folder = Path(os.environ.get(FOLDER_VARIABLE) or Path.cwd())
        file = next(file for above in (folder, *folder.parents) if (file := above / "pyproject.toml").is_file())
        content = file.read_bytes()
    except (StopIteration, OSError):
        return {}
    return _table(file, content) if b"guard" in content.lower() else {}  # others' broken files are not our business


@functools.lru_cache(4)
def _table(file: Path, content: bytes) -> dict[str, Found]:
    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid TOML in UTF-8: {error}.") from None
    found: dict[str, Found] = {}
    for title, table in tools.items() if isinstance(tools, dict) else ():
        if _clean(title) in _TABLES and not isinstance(table, dict):
            raise ValueError(f"{file}: tool.{title} must be one table, under the heading [tool.ddp-guard].")
        for key, value in table.items() if _clean(title) in _TABLES else ():
            if (name := _clean(key)) not in KEYS:
                raise ValueError(f"{file}: [tool.{title}] has no key {key!r}. {suggest(name, KEYS)}")
            if name in found:
                raise ValueError(f"{file}: [tool.{title}] gives {name} twice. Keep one.")
            if name == "report_dir" and isinstance(value, str) and value.strip() and "://" not in value:
                value = str(file.parent / os.path.expanduser(value.strip()))
            found[name] = Found(f"{file}: {key}", value)
    return found
