"""`ddp-guard run` puts this folder on PYTHONPATH, so every Python process of the job runs this first.

It has to work in any Python, and imports the guard only in a process that makes a process group.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

_GROUPS = "torch.distributed.distributed_c10d"


def _watch_from_the_first_group(c10d: "ModuleType") -> None:
    set_default = c10d._update_default_pg

    @functools.wraps(set_default)
    def sets_default(group: object) -> None:
        set_default(group)
        if group is not None:
            try:
                from lightning_ddp_guard import watch
            except ImportError as error:
                print(f"ddp-guard: {sys.executable} cannot import the guard ({error}).", file=sys.stderr)
            else:
                watch()

    vars(c10d)["_update_default_pg"] = sets_default


class _AfterImport:
    """Waits among Python's finders for torch's module of process groups."""

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> object:
        if name != _GROUPS:
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == _GROUPS:
                    _watch_from_the_first_group(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _AfterImport())  # type: ignore[arg-type]
_run_the_one_that_this_hides()
