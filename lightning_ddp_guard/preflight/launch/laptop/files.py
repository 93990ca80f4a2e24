"""The script's writes go to a copy of the file system's tree, and it reads them back from there."""

import builtins
import functools
import os
import posix
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch
from wrapt import register_post_import_hook

from lightning_ddp_guard.preflight.launch.laptop.aliases import Function, replace_everywhere

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def _mode_of(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def _path(given: object, dir_fd: object = None) -> str | None:
    if not isinstance(given, str | bytes | os.PathLike):
        return None
    folder = "" if dir_fd is None else os.path.realpath(f"/dev/fd/{dir_fd}")
    return os.path.abspath(os.path.join(folder, os.fsdecode(given))) if given else None


def _caches() -> list[str]:
    """Downloads are worth keeping."""
    named = map(os.environ.get, ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"))
    folders = [os.path.abspath(folder) for folder in (os.path.expanduser("~/.cache"), *filter(None, named))]
    return [folder for folder in folders if not Path.cwd().is_relative_to(folder)]


class _Listing(list[os.DirEntry[str]]):
    """What `os.scandir` returns, for two folders at once."""

    def __enter__(self) -> "_Listing":
        return self

    def __next__(self) -> os.DirEntry[str]:
        if not self:
            raise StopIteration
        return self.pop(0)

    def close(self, *_: object) -> None: ...

    __exit__ = close


class Overlay:
    def __init__(self, root: Path, writable: Sequence[Path]) -> None:
        self._root = str(root)
        self._writable = tuple(f"{folder}/" for folder in (root, *writable, *_caches(), "/dev", "/proc", "/sys"))
        self._removed: set[str] = set()

    def _is_kept(self, path: str) -> bool:
        return not f"{path}/".startswith(self._writable)

    def _is_there(self, path: str) -> bool:
        gone = self._removed and any(str(folder) in self._removed for folder in (path, *Path(path).parents))
        return not gone and bool(_mode_of(path))

    def to_read(self, path: str) -> str:
        if not self._is_kept(path):
            return path
        copied = _mode_of(self._root + path)
        untouched = not copied or stat.S_ISDIR(copied)
        return path if untouched and (self._is_there(path) or not (copied or self._removed)) else self._root + path

    def to_write(self, path: str, keeps_contents: bool = False) -> str:
        if not self._is_kept(path):
            return path
        if os.path.isdir(os.path.dirname(path)):
            os.makedirs(self._root + os.path.dirname(path), exist_ok=True)
        if keeps_contents and self.to_read(path) == path and os.path.isfile(path):
            with open(path, "rb") as original, open(self._root + path, "wb") as copy:
                shutil.copyfileobj(original, copy)
        return self._root + path

    def replacements(self) -> dict[Function, Function]:
        def whole(path: str, *_: object, **__: object) -> str:
            return self.to_write(path)

        def edited(path: str, *_: object, **__: object) -> str:
            return self.to_write(path, keeps_contents=True)

        found: dict[Function, Function] = {
            builtins.open: self._redirected(builtins.open, self._for_open, "file"),
            os.open: self._redirected(os.open, self._for_os_open),
            torch.save: self._redirected(torch.save, whole, "f", position=1),
            torch.jit.save: self._redirected(torch.jit.save, whole, "f", position=1),
            os.symlink: self._redirected(os.symlink, whole, "dst", position=1),
            os.link: lambda source, target, **_: shutil.copyfile(source, target),
            os.mkdir: self._mkdir,
            os.listdir: self._listdir,
            os.scandir: self._scandir,
        }
        readers: list[Function] = [os.stat, os.lstat, os.access, os.readlink, os.chdir]
        found |= {call: self._redirected(call, lambda path, *_, **__: self.to_read(path)) for call in readers}
        found |= {call: self._redirected(call, edited) for call in (os.chmod, os.utime, os.truncate)}
        found |= {call: functools.partial(self._remove, call) for call in (os.remove, os.unlink, os.rmdir)}
        return found | dict.fromkeys((os.rename, os.replace), self._rename)

    def _redirected(self, call: Function, where: Callable[..., str], name: str = "path", position: int = 0) -> Function:
        @functools.wraps(call)
        def redirected(*args: object, **kwargs: object) -> object:
            by_name = len(args) <= position
            path = _path(kwargs.get(name) if by_name else args[position], kwargs.get("dir_fd"))
            rest = {key: value for key, value in kwargs.items() if key not in (name, "dir_fd")}
            if path is None or (target := where(path, *args[position + 1 :], **rest)) == path:
                return call(*args, **kwargs)
            return call(*args[:position], target, *args[position + 1 :], **rest)

        return redirected

    def _for_open(self, path: str, mode: str = "r", *_: object, **options: object) -> str:
        if options.get("opener"):  # it gets to `os.open`, and may not use this path at all
            return path
        return self.to_write(path, "w" not in mode) if set(mode) & set("wax+") else self.to_read(path)

    def _for_os_open(self, path: str, flags: int, *_: object, **__: object) -> str:
        return self.to_write(path, not flags & os.O_TRUNC) if flags & _WRITING else self.to_read(path)

    def _mkdir(self, path: object, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        whole = _path(path, dir_fd) or ""
        if not self._is_kept(whole) or self._is_there(whole) or not whole:
            return posix.mkdir(whole, mode)
        with suppress(FileExistsError):  # every rank runs what comes before mp.spawn
            posix.mkdir(self.to_write(whole), mode)
        return None

    def _remove(self, remove: Function, path: object, *, dir_fd: int | None = None) -> None:
        whole = _path(path, dir_fd) or ""
        if not self._is_kept(whole):
            remove(whole)
        elif not self._is_there(whole):
            remove(self._root + whole)
        else:
            self._removed.add(whole)
            with suppress(OSError):
                remove(self._root + whole)

    def _rename(self, src: object, dst: object, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        source, target = _path(src, src_dir_fd) or "", _path(dst, dst_dir_fd) or ""
        if self._is_kept(source) and self._is_there(source) and os.path.isdir(source):
            posix.symlink(source, self.to_write(target))  # it may hold a dataset
        else:
            posix.replace(self.to_write(source, keeps_contents=True), self.to_write(target))
        self._removed |= {source} if self._is_kept(source) and _mode_of(source) else set()

    def _listdir(self, path: str | int = ".") -> list[str]:
        return [entry.name for entry in self._scandir(path)]

    def _scandir(self, path: str | int = ".") -> Iterator[os.DirEntry[str]]:
        whole = _path(".", path) if isinstance(path, int) else _path(path)
        if whole is None or not self._is_kept(whole) or not (self._removed or _mode_of(self._root + whole)):
            return posix.scandir(path)
        own = {entry.name: entry for entry in posix.scandir(self._root + whole)} if _mode_of(self._root + whole) else {}
        real = posix.scandir(path) if self._is_there(whole) or not _mode_of(self._root + whole) else ()
        kept = {entry.name: entry for entry in real if os.path.join(whole, entry.name) not in self._removed}
        return _Listing((kept | {n: e for n, e in own.items() if n not in kept or not e.is_dir()}).values())

    def install(self) -> None:
        def whole(path: str, *_: object, **__: object) -> str:
            return self.to_write(path)

        def patch_safetensors(module: ModuleType) -> None:
            save = self._redirected(module.save_file, whole, "filename", position=1)
            load = self._redirected(module.load_file, lambda path, *_, **__: self.to_read(path), "filename")
            replace_everywhere({module.save_file: save, module.load_file: load})

        script_module = torch.jit.RecursiveScriptModule
        script_module.save = self._redirected(script_module.save, whole, "f", position=1)  # type: ignore[method-assign]
        replace_everywhere(self.replacements())
        register_post_import_hook(patch_safetensors, "safetensors.torch")
