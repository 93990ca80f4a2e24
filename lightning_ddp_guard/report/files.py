"""Reading and writing reports, on local disks and behind fsspec."""

import json
import posixpath
import uuid
from contextlib import suppress

from fsspec.core import url_to_fs

from lightning_ddp_guard.report.document import Report, UnreadableReport

JSON_NAME = "report.json"
HTML_NAME = "report.html"


def inside(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def same_file(first: str, second: str) -> bool:
    (one, one_path), (other, other_path) = url_to_fs(first), url_to_fs(second)
    return bool(one.protocol == other.protocol and posixpath.normpath(one_path) == posixpath.normpath(other_path))


def replace_file(url: str, text: str) -> None:
    """Readers see the old file or the new one, never a part. A failed write leaves the old one."""
    filesystem, path = url_to_fs(url)
    folder, _, name = path.rpartition("/")
    filesystem.makedirs(folder or "/", exist_ok=True)
    if filesystem.isdir(path):
        raise IsADirectoryError(f"{url} is a folder")
    draft = f"{folder}/.{name}.{uuid.uuid4().hex[:8]}"
    try:
        filesystem.pipe_file(draft, text.encode(errors="backslashreplace"))
        filesystem.mv(draft, path)
    except BaseException:
        with suppress(Exception):
            filesystem.rm_file(draft)
        raise


def write_json(report: Report, url: str) -> None:
    replace_file(url, json.dumps(report.to_dict(), indent=1) + "\n")


def locate(url: str) -> str:
    """The report that a path means: the file itself, or the one in a report folder or a log folder."""
    filesystem, path = url_to_fs(url)
    if not filesystem.isdir(path):
        return url
    nested = f"ddp_guard/{JSON_NAME}"
    return inside(url, nested if filesystem.exists(inside(path, nested)) else JSON_NAME)


def read_json(url: str) -> Report:
    try:
        filesystem, path = url_to_fs(url)
        stored = json.loads(filesystem.cat_file(path))
    except FileNotFoundError:
        raise UnreadableReport("there is no such file") from None
    except OSError as error:
        raise UnreadableReport(str(error)) from None
    except json.JSONDecodeError as error:
        raise UnreadableReport(
            f"it is truncated or not JSON ({error.msg}: line {error.lineno}, column {error.colno})"
        ) from None
    except UnicodeDecodeError:
        raise UnreadableReport("it is not a text file") from None
    return Report.from_dict(stored)
