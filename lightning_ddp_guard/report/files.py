"""Reading and writing reports, on local disks and behind fsspec."""

import json
import posixpath
import uuid
from contextlib import suppress

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from lightning_ddp_guard.report.document import TOO_DEEP, Report, UnreadableReport

JSON_NAME = "report.json"
HTML_NAME = "report.html"
MAX_BYTES = 256 << 20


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


def as_json(report: Report) -> str:
    return json.dumps(report.to_dict(), indent=1) + "\n"


def write_json(report: Report, url: str) -> None:
    replace_file(url, as_json(report))


def read_json(url: str) -> Report:
    return read_from(*url_to_fs(url))


def read_from(filesystem: AbstractFileSystem, path: str) -> Report:
    try:
        if (filesystem.size(path) or 0) > MAX_BYTES:
            raise UnreadableReport(f"it is larger than {MAX_BYTES >> 20} MB, which no report is")
        stored = json.loads(filesystem.cat_file(path))
    except FileNotFoundError:
        raise UnreadableReport("there is no such file") from None
    except json.JSONDecodeError as error:
        raise UnreadableReport(
            f"it is truncated or not JSON ({error.msg}: line {error.lineno}, column {error.colno})"
        ) from None
    except UnicodeDecodeError:
        raise UnreadableReport("it is not a text file") from None
    except RecursionError:
        raise UnreadableReport(TOO_DEEP) from None
    except (OSError, ValueError) as error:
        raise UnreadableReport(str(error)) from None
    return Report.from_dict(stored)
