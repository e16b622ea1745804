"""Writing a capsule's files from a thread, so that a slow or stuck disk cannot hold the job."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradaudit.capsule.folder import CapsuleFolder, Label
from gradaudit.capsule.retention import choose_removals
from gradaudit.deadline import Deadline
from gradaudit.guard import guard, log
from gradaudit.run_dir.files import atomic_file
from gradaudit.torch_internals.tensors import storage_key

FORMAT = 1

_writers: list[threading.Thread] = []


def size_of(contents: Any) -> int:
    _with_tensors(contents, lambda each: each, found := dict[object, Tensor]())
    return sum(each.numel() * each.element_size() for each in found.values())


def on_the_host(contents: Any) -> Any:
    """A copy that training cannot change. Of a slice, it leaves out the rest of the data set."""
    return _with_tensors(contents, lambda each: each.detach().to("cpu", copy=True), {})


def _with_tensors(
    value: Any, change: Callable[[Tensor], Tensor], done: dict[object, Tensor]
) -> Any:
    """A tensor that is there twice is changed once."""
    if isinstance(value, Tensor):
        key: object = id(value)
        if value.layout == torch.strided and not value.is_nested and storage_key(value):
            key = (
                storage_key(value),
                value.storage_offset(),
                value.shape,
                value.stride(),
                value.dtype,
            )
        if key not in done:
            done[key] = change(value)
        return done[key]
    if type(value) is dict:
        return {name: _with_tensors(each, change, done) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_with_tensors(each, change, done) for each in value])
    return value


def write_capsule(
    folder: CapsuleFolder, name: str, contents: dict[str, Any], label: Label, room: int
) -> None:
    folder.make()
    with atomic_file(folder.path(name)) as file:
        torch.save(contents, file)
        folder.write_label(name, replace(label, written_in=folder.capsules.stat().st_ino))
    with contextlib.suppress(OSError):
        make_room(folder, name, room)


def write_shard(folder: CapsuleFolder, name: str, rank: int, pieces: dict[str, Any]) -> None:
    folder.make()
    with atomic_file(folder.shard_path(name, rank)) as file:
        torch.save(pieces, file)


def make_room(folder: CapsuleFolder, newest: str, room: int) -> None:
    for capsule, reason in choose_removals(folder.stored(), newest, room, time.time()):
        with contextlib.suppress(PermissionError):  # It is another user's.
            folder.remove(capsule.name, reason)
    folder.forget_old_removals()


def write_by(deadline: Deadline, write: Callable[[], None]) -> str | None:
    """Return why it failed or an empty string. With None, it goes on in the background."""
    outcome: list[str] = []
    late = threading.Event()

    def run() -> None:
        try:
            write()
            outcome.append("")
        except (OSError, RuntimeError) as error:
            outcome.append(str(error))
            if late.is_set():
                log.warning("gradaudit: no capsule was saved: %s", error)

    writer = threading.Thread(target=guard, args=(run,), name="gradaudit-capsule", daemon=True)
    try:
        writer.start()
    except RuntimeError:  # Python starts no thread at exit.
        return "the process was exiting"
    _writers[:] = [*filter(threading.Thread.is_alive, _writers), writer]
    writer.join(max(0.0, deadline.left))
    late.set()
    return outcome[0] if outcome else None if writer.is_alive() else "an internal error"


def finish_writes(seconds: float) -> None:
    deadline = Deadline(seconds)
    while _writers:
        _writers.pop().join(max(0.0, deadline.left))
