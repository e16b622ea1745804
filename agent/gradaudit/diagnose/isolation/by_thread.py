"""What all threads share, replaced during a replay by something that tells the threads apart."""

import builtins
import io
import logging
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from types import BuiltinMethodType, MethodType
from typing import Any

import torch

from gradaudit import sites
from gradaudit.diagnose.isolation.proxies import Sink
from gradaudit.record.random_state import RandomState

_CHANGING_FILES = "mkdir remove unlink rename replace rmdir".split()
# They keep kernels on disk, and read back what they have written.
_COMPILERS = ("/triton/", "/_inductor/", "/_dynamo/", "cpp_extension", "<frozen importlib")


class _ByThread:
    """It is `own` for the thread that has built it, until that ends, and `usual` for any other."""

    def __init__(self, own: Any, usual: Any) -> None:
        self.thread: int | None = get_ident()
        self.own, self.usual = own, usual

    def _chosen(self) -> Any:
        return self.own if get_ident() == self.thread else self.usual

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._chosen()(*args, **kwargs)


@contextmanager
def _replaced(owner: Any, name: str, own: Any) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, by_thread := _ByThread(own, usual))
    try:
        yield
    finally:
        by_thread.thread = None
        if vars(owner).get(name) is by_thread:
            setattr(owner, name, usual)


@contextmanager
def for_this_thread(kind: type, name: str, own: Callable[..., Any]) -> Iterator[None]:
    """Replace a method."""
    usual, thread = getattr(kind, name), get_ident()
    setattr(kind, name, lambda *args: (own if get_ident() == thread else usual)(*args))
    try:
        yield
    finally:
        setattr(kind, name, usual)


class _Muted:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def no_output() -> Iterator[None]:
    """What the step prints, logs and saves, it has printed, logged and saved already."""
    real_open, real_handle = io.open, logging.Logger.callHandlers

    def open_for_nothing(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = not set(mode).isdisjoint("wax+") and not isinstance(file, int)
        if writes and not _is_compiling():
            file, mode = os.devnull, mode.replace("x", "w")
        return real_open(file, mode, *args, **kwargs)

    def log_only_ours(logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger.name == "gradaudit":
            real_handle(logger, record)

    with ExitStack() as stack:
        for name in ("stdout", "stderr"):
            stack.enter_context(_replaced(sys, name, _Muted(getattr(sys, name))))
        stack.enter_context(for_this_thread(logging.Logger, "callHandlers", log_only_ours))
        for owner in (builtins, io):
            stack.enter_context(_replaced(owner, "open", open_for_nothing))
        for name in _CHANGING_FILES:
            stack.enter_context(_replaced(os, name, _only_for_compilers(getattr(os, name))))
        stack.enter_context(_replaced(torch.serialization, "_open_zipfile_writer", Sink()))
        yield


def _is_compiling() -> bool:
    files = (frame.f_code.co_filename for frame in sites.frames())
    inside = (file for file in files if not file.endswith("eval_frame.py"))
    return any(part in file for file in inside for part in _COMPILERS)


def _only_for_compilers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs) if _is_compiling() else None


class OwnGenerators:
    """The replay's own random generators on the host. Each begins as the script's is now."""

    def __init__(self) -> None:
        self.torch = torch.default_generator.clone_state()
        self._python = random.Random()
        self._python.setstate(random.getstate())
        # Each global generator, with the replay's and the module whose functions draw from it.
        self.pairs: list[tuple[Any, Any, Any]] = [(vars(random)["_inst"], self._python, random)]
        self._numpy = None
        if numpy := sys.modules.get("numpy.random"):
            self._numpy = numpy.RandomState(type(numpy.get_bit_generator())())
            self._numpy.set_state(numpy.get_state(legacy=False))
            self.pairs.append((vars(numpy.mtrand)["_rand"], self._numpy, numpy))

    def restore(self, state: RandomState) -> None:
        state = state.decoded()
        self.torch.set_state(state.cpu)
        self._python.setstate(state.python)
        if self._numpy is not None and state.numpy is not None:
            self._numpy.set_state(state.numpy)

    @contextmanager
    def in_place(self, *, of_torch_too: bool) -> Iterator[Callable[[Iterable[Any]], None]]:
        """Yield what also diverts the names that some Python modules have imported."""
        with ExitStack() as stack:

            def divert_imported(modules: Iterable[Any]) -> None:
                for module in modules:
                    for name, value in list(vars(module).items()):
                        if type(value) in (MethodType, BuiltinMethodType):
                            own = (own for real, own, _ in self.pairs if real is value.__self__)
                            for method in (getattr(each, value.__name__) for each in own):
                                stack.enter_context(_replaced(module, name, method))

            for _, own, module in self.pairs:
                for name in filter(lambda name: hasattr(own, name), module.__all__):
                    stack.enter_context(_replaced(module, name, getattr(own, name)))
            if of_torch_too:  # A checkpoint saves and restores its state through this name.
                stack.enter_context(_replaced(torch.random, "default_generator", self.torch))
            yield divert_imported
