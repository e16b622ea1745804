"""Keeping the code that a replay runs from changing the user's files. It needs no torch.

A file that was there before is never written, removed or renamed: the code gets a copy instead.
New files are real, since a library in C may read them back, and are removed afterwards. The
processes of one replay share what they know through a folder.
"""

import builtins
import contextlib
import errno
import functools
import glob
import hashlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gradaudit import sites
from gradaudit.hooks.imports import when_imported

Function = Callable[..., Any]

_LARGEST_COPY = 1 << 30
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_CACHE_VARIABLES = (
    "HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE TORCH_HOME TORCH_EXTENSIONS_DIR TRITON_CACHE_DIR"
    " TORCHINDUCTOR_CACHE_DIR XDG_CACHE_HOME".split()
)
# These write from C. Each has the place and the name of its path, and whether it reads the file.
_LIBRARY_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer_file.__init__", 1, "name", False),
    ("safetensors.torch", "save_file", 1, "filename", False),
    ("safetensors.numpy", "save_file", 1, "filename", False),
    ("sqlite3", "connect", 0, "database", True),
    ("h5py", "File.__init__", 1, "name", True),
)
_real_open = io.open


class FileGuard:
    def __init__(self, folder: Path, *, allows_programs: bool) -> None:
        """Without `allows_programs`, the user's code may start none, since none is guarded."""
        self._folder = os.path.realpath(folder)
        self._allows_programs = allows_programs
        self._unguarded = tuple(
            os.path.join(each, "") for each in (self._folder, "/dev", "/proc", "/sys", *_caches())
        )
        self._undo = contextlib.ExitStack()
        self._active = False
        # The files that this process has opened only to read them, outside the caches.
        self.read: set[str] = set()

    def begin(self) -> None:
        self._active = True
        for owner in (builtins, io):
            self._patch(owner, "open", self._open)
        self._patch(os, "open", self._open_descriptor)
        self._patch(os, "mkdir", self._mkdir)
        self._patch(shutil, "rmtree", self._remove)
        for names, handler in (
            ("remove unlink rmdir", self._remove),
            ("rename replace", self._rename),
            ("link symlink", self._link),
            ("truncate chmod utime", self._change),
        ):
            for name in names.split():
                self._patch(os, name, handler)
        for writer in _LIBRARY_WRITERS:
            when_imported(writer[0], functools.partial(self._patch_writer, *writer))
        audits = _active_audits()
        audits.append(self._audit)
        self._undo.callback(audits.remove, self._audit)

    def end(self) -> None:
        self._active = False
        self._undo.close()

    def remove_new_files(self) -> None:
        """Call it once no process of the replay is left."""
        new = [os.fsdecode(each.read_bytes()) for each in Path(self._folder).glob("*.new")]
        for path in sorted(new, reverse=True):
            with contextlib.suppress(OSError):
                (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)

    def _patch(self, owner: Any, name: str, handler: Function) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            by_descriptor = any(v is not None for k, v in kwargs.items() if k.endswith("dir_fd"))
            if by_descriptor or not self._active:
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        # Like a built-in function, a partial does not become a method of a class that holds it.
        unbound = functools.update_wrapper(functools.partial(guarded), original)
        setattr(owner, name, guarded if isinstance(owner, type) else unbound)
        self._undo.callback(setattr, owner, name, original)

    def _patch_writer(self, module: str, path: str, place: int, keyword: str, reads: bool) -> None:
        def write(original: Function, *args: Any, **kwargs: Any) -> Any:
            given = dict(enumerate(args))
            if place in given:
                given[place] = self._to_write(given[place], reads)
            elif keyword in kwargs:
                kwargs[keyword] = self._to_write(kwargs[keyword], reads)
            return original(*given.values(), **kwargs)

        *outer, name = path.split(".")
        with contextlib.suppress(AttributeError):
            if self._active:
                self._patch(functools.reduce(getattr, outer, sys.modules[module]), name, write)

    # What each function does instead

    def _open(self, original: Function, file: Any, mode: str = "r", *args: Any, **kw: Any) -> Any:
        if set(mode).isdisjoint("wax+"):
            return original(self._to_read(file), mode, *args, **kw)
        if kw.get("opener") is None:  # An opener calls `os.open`.
            file = self._to_write(file, "w" not in mode, exclusive="x" in mode)
        return original(file, mode, *args, **kw)

    def _open_descriptor(
        self, original: Function, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        if flags & _WRITES:
            path = self._to_write(path, not flags & os.O_TRUNC, exclusive=bool(flags & os.O_EXCL))
        return original(path, flags, *args, **kwargs)

    def _mkdir(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        real = _place(path)
        if not self._has(real, "removed"):
            original(path, *args, **kwargs)
            self._mark(real, "new")

    def _remove(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_the_users(real := _place(path)):
            self._mark(real, "removed")
        else:
            original(path, *args, **kwargs)

    def _rename(self, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = _place(src), _place(dst)
        if not self._is_the_users(source) and not self._is_the_users(target):
            self._mark(target, "new")
            original(src, dst, **kwargs)
            return
        if os.path.isfile(source):
            shutil.copyfile(source, target)
        self._remove(shutil.rmtree if os.path.isdir(source) else os.remove, source)

    def _link(self, original: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not self._has(target := _place(dst), "removed"):
            original(src, dst, *args, **kwargs)
            self._mark(target, "new")

    def _change(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(path, int) or not self._is_the_users(os.path.realpath(os.fsdecode(path))):
            original(path, *args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Refuse what has gone around the patches, as a function that was imported earlier does."""
        if event == "open" and not isinstance(args[0], int) and args[2] & _WRITES:
            path = os.path.realpath(os.fsdecode(args[0]))
            if os.path.isfile(path) and not args[2] & os.O_EXCL and self._is_the_users(path):
                raise PermissionError(errno.EACCES, "a replay changes none of your files", path)
        elif event in ("os.system", "subprocess.Popen") and not self._allows_programs:
            if (stack := sites.current_stack()) and not stack[0].library:
                raise PermissionError("a replay starts no program, which could change your files")

    # Which file is meant

    def _to_read(self, file: Any) -> Any:
        if not isinstance(file, str | bytes | os.PathLike):
            return file
        if self._has(path := os.path.realpath(os.fsdecode(file)), "copy"):
            return self._marker(path, "copy")
        if not path.startswith(self._unguarded):
            self.read.add(path)
        return file

    def _to_write(self, file: Any, keeps_contents: bool, *, exclusive: bool = False) -> Any:
        if not isinstance(file, str | bytes | os.PathLike):
            return file
        if not os.path.lexists(path := os.path.realpath(os.fsdecode(file))):
            self._mark(path, "new")
        if not (os.path.isfile(path) and self._is_the_users(path)):
            return file
        copy, removed = self._marker(path, "copy"), self._has(path, "removed")
        if keeps_contents and not (removed or exclusive or os.path.exists(copy)):
            if os.path.getsize(path) > _LARGEST_COPY:
                reason = "a replay changes none of your files, and this one is too large to copy"
                raise PermissionError(errno.EACCES, reason, path)
            shutil.copyfile(path, copy)
        return file if exclusive and not removed else copy

    def _is_the_users(self, path: str) -> bool:
        if path.startswith(self._unguarded) or not os.path.lexists(path):
            return False
        return not any(self._has(str(each), "new") for each in (path, *Path(path).parents))

    def _marker(self, path: str, kind: str) -> str:
        return os.path.join(self._folder, f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.{kind}")

    def _has(self, path: str, kind: str) -> bool:
        return os.path.exists(self._marker(path, kind))

    def _mark(self, path: str, kind: str) -> None:
        if not path.startswith(self._unguarded):
            with _real_open(self._marker(path, kind), "wb") as file:
                file.write(os.fsencode(path))


@contextlib.contextmanager
def files_guarded() -> Iterator[None]:
    """For a replay in this process."""
    with tempfile.TemporaryDirectory(prefix="gradaudit-") as folder:
        guard = FileGuard(Path(folder), allows_programs=False)
        guard.begin()
        try:
            yield
        finally:
            guard.end()
            guard.remove_new_files()


@functools.cache
def _active_audits() -> list[Function]:
    """An audit hook cannot be removed and slows the whole process, so all guards share one."""
    audits: list[Function] = []

    def hook(event: str, args: tuple[Any, ...]) -> None:
        for audit in audits:
            audit(event, args)

    sys.addaudithook(hook)
    return audits


def _place(path: Any) -> str:
    """Its real path, apart from a link at its end."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _caches() -> list[str]:
    """Where libraries keep downloads and kernels. Those are theirs, and are worth keeping."""
    named = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    usual = map(os.path.expanduser, ("~/.cache", "~/.triton"))
    kernels = glob.glob(os.path.join(tempfile.gettempdir(), "torchinductor_*"))
    folders = map(os.path.realpath, (*named, *usual, *kernels))
    return [each for each in folders if not Path.cwd().is_relative_to(each)]
