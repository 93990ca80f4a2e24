"""A report folder, which any number of runs may share, also at the same time.

Each run writes a file of its own under `runs/`, so none needs a lock to be kept. `report.json` repeats the latest.
"""

import hashlib
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from lightning_ddp_guard.report import files, run
from lightning_ddp_guard.report.document import Report, UnreadableReport

RUNS = "runs"
CHECKPOINT_NAME = "stopped.ckpt"
_OWN_FILE = re.compile(rf"/{RUNS}/(earlier-)?[0-9a-f]{{12}}\.json$")


class StoredRun(NamedTuple):
    file: str  # from the folder that was asked for
    is_latest: bool  # of its report folder
    report: Report | None
    fault: str = ""  # why there is none

    @property
    def title(self) -> str:
        return self.file if self.is_latest else f"{self.file} (an earlier run)"


def own_file(folder: str, report: Report) -> str:
    return files.inside(folder, f"{RUNS}/{run.id_of(report)}.json")


def save(report: Report, folder: str, latest_since: str, page: str | None) -> bool:
    """Returns whether it is the folder's latest. Without `page`, an earlier one is removed, as it is no longer true."""
    text, latest = files.as_json(report), files.inside(folder, files.JSON_NAME)
    files.replace_file(own_file(folder, report), text)
    filesystem, path = url_to_fs(latest)
    if filesystem.isfile(path) and not _makes_way(folder, report, latest_since):
        return False
    files.replace_file(latest, text)
    if page is not None:
        files.replace_file(files.inside(folder, files.HTML_NAME), page)
    elif filesystem.exists(stale := posixpath.join(posixpath.dirname(path), files.HTML_NAME)):
        with suppress(FileNotFoundError):
            filesystem.rm_file(stale)
    return True


def _makes_way(folder: str, report: Report, latest_since: str) -> bool:
    """Whether `report.json` may be replaced. One that has no copy, as from an earlier release, gets one first."""
    filesystem, path = url_to_fs(files.inside(folder, files.JSON_NAME))
    with suppress(UnreadableReport):
        stored = files.read_from(filesystem, path)
        if run.id_of(stored) == run.id_of(report):
            return True
        if filesystem.exists(url_to_fs(own_file(folder, stored))[1]):
            return bool(stored.sections.get("started", "") <= latest_since)
    content = filesystem.cat_file(path)
    copy = f"{RUNS}/earlier-{hashlib.sha256(content).hexdigest()[:12]}.json"
    filesystem.pipe_file(posixpath.join(posixpath.dirname(path), copy), content)
    return True


@contextmanager
def place_for_a_checkpoint(folder: str, report: Report, resumed_from: str) -> Iterator[str]:
    """`stopped.ckpt`, unless that is another run's. The one that this run resumed from may be replaced."""
    usual = files.inside(folder, CHECKPOINT_NAME)
    filesystem, path = url_to_fs(usual)
    claim = f"{path}.saving"
    try:
        filesystem.makedirs(claim, exist_ok=False)  # jobs of a sweep tend to stop together
    except FileExistsError:
        claim = ""
    is_free = claim and (not filesystem.exists(path) or (resumed_from and files.same_file(resumed_from, usual)))
    try:
        yield usual if is_free else files.inside(folder, f"stopped-{run.id_of(report)}.ckpt")
    finally:
        if claim:
            with suppress(OSError):
                filesystem.rmdir(claim)


def runs_under(url: str) -> list[StoredRun]:
    """By report folder, and in each the oldest first. For a file, that run alone."""
    filesystem, root = url_to_fs(url)
    if not filesystem.isdir(root):
        return [_read(filesystem, root, "", True)]
    root, found = root.rstrip("/"), []
    paths = [path for path in filesystem.find(root or "/") if path.endswith(".json")]
    copies: dict[str, list[str]] = {}  # by folder
    for path in filter(_OWN_FILE.search, paths):
        copies.setdefault(posixpath.dirname(path), []).append(path)
    for path in (path for path in paths if posixpath.basename(path) == files.JSON_NAME):
        latest = _read(filesystem, path, path[len(root) + 1 :], True)
        own = f"/{run.id_of(latest.report)}.json" if latest.report else "/"
        others = copies.get(posixpath.join(posixpath.dirname(path), RUNS), ())
        earlier = [
            _read(filesystem, other, other[len(root) + 1 :], False) for other in others if not other.endswith(own)
        ]
        found += [
            *sorted(earlier, key=lambda one: one.report.sections.get("started", "") if one.report else ""),
            latest,
        ]
    return found or [StoredRun(files.JSON_NAME, True, None, "there is no such file, here or in a folder below")]


def _read(filesystem: AbstractFileSystem, path: str, name: str, is_latest: bool) -> StoredRun:
    try:
        return StoredRun(name, is_latest, files.read_from(filesystem, path))
    except UnreadableReport as error:
        return StoredRun(name, is_latest, None, str(error))
