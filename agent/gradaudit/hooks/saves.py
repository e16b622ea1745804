"""Noticing that the script has saved something, and where."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from gradaudit import sites
from gradaudit.deadline import is_diagnosing
from gradaudit.guard import guard
from gradaudit.hooks.events import Reaction
from gradaudit.hooks.route import ROUTE

# These fill a folder, and their users resume from that and not from one of its files.
_FOLDER_WRITERS = {
    "transformers": ("save_pretrained", "_save"),
    "diffusers": ("save_pretrained",),
    "peft": ("save_pretrained",),
    "accelerate": ("save_accelerator_state", "save_model"),
    "deepspeed": ("save_checkpoint",),
}


class Saved(NamedTuple):
    contents: Any
    file: str
    # The checkpoint is the folder that the file lies in.
    is_folder: bool = False


class Copied(NamedTuple):
    source: str
    target: str


# It is told of a save as that begins, and returns what to call once the file is whole.
Listener = Callable[[Saved | Copied], Callable[[], object] | None]


class Saves:
    def __init__(self) -> None:
        self._listener: Callable[[], Listener | None] = lambda: None
        # Being written in the background, with the weights of the step at which each began.
        self._under_way: set[str] = set()

    def listen(self, method: Listener) -> None:
        self._listener = weakref.WeakMethod(method)

    def saving(self, arguments: tuple[str, ...], args: Any, kwargs: Any) -> Reaction:
        if (begun := self._begin(arguments, args, kwargs)) is None:
            return None

        def finish(_result: Any, error: BaseException | None) -> None:
            if error is None:
                begun[1]()

        return finish

    def saving_later(self, args: Any, kwargs: Any) -> Reaction:
        """`async_save`, which copies the weights now and returns a future."""
        if (begun := self._begin(("state_dict",), args, kwargs)) is None:
            return None
        file, written = begun
        self._under_way.add(file)

        def done(future: Any) -> None:
            self._under_way.discard(file)
            if future is not None and not future.cancelled() and future.exception() is None:
                written()

        def finish(result: Any, error: BaseException | None) -> None:
            if error is not None:
                done(None)
            else:
                future = getattr(result, "upload_completion", result)
                future.add_done_callback(functools.partial(guard, done))

        return finish

    def _begin(
        self, arguments: tuple[str, ...], args: Any, kwargs: Any
    ) -> tuple[str, Callable[[], object]] | None:
        if (listener := self._listener()) is None or is_diagnosing():
            return None
        ROUTE.receiver.about_to_save()
        given = dict(zip(arguments, args, strict=False)) | kwargs
        if is_folder := len(arguments) == 1:
            target = given.get("checkpoint_id") or getattr(given.get("storage_writer"), "path", "")
        else:
            target = given.get(arguments[1])
        if not isinstance(target, str | os.PathLike):
            target = getattr(target, "name", None)
        if not target or not isinstance(target, str | os.PathLike):
            return None
        file = os.path.abspath(os.fsdecode(target))
        file = os.path.join(file, ".metadata") if is_folder else file
        saved = Saved(given.get(arguments[0]), file, is_folder or _fills_a_folder())
        written = None if file in self._under_way else listener(saved)
        return None if written is None else (file, written)

    def copying(self, args: Any, kwargs: Any) -> Reaction:
        listener, given = self._listener(), dict(zip(("src", "dst"), args, strict=False)) | kwargs
        if listener is None or is_diagnosing():
            return None

        def finish(result: Any, error: BaseException | None) -> None:
            paths = (given.get("src"), result or given.get("dst"))
            if not error and all(isinstance(each, str | os.PathLike) for each in paths):
                listener(Copied(*(os.path.abspath(os.fsdecode(each)) for each in paths)))

        return finish


def _fills_a_folder() -> bool:
    for frame in sites.frames():
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if frame.f_code.co_name in _FOLDER_WRITERS.get(package, ()):
            return True
    return False


SAVES = Saves()
