"""A process group with nobody else in it, for a step that asks for its rank or has a collective."""

import contextlib
import importlib
import sys
from collections.abc import Iterator

import torch.distributed as dist

# Importing it registers the backend `fake`, which communicates nothing.
_FAKE_BACKEND = "torch.testing._internal.distributed.fake_pg"


def place_in_the_world() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


@contextlib.contextmanager
def absent_peers(place: tuple[int, int] | None) -> Iterator[None]:
    """`place` is the job's rank and world size. The tracer answers collectives, as in the job."""
    with contextlib.ExitStack() as stack:
        if place is not None and dist.is_available() and not dist.is_initialized():
            # Without it, only a step that needs a group fails.
            with contextlib.suppress(ImportError, RuntimeError, ValueError, AssertionError):
                fake = importlib.import_module(_FAKE_BACKEND)
                hook = sys.excepthook
                dist.init_process_group(
                    "fake", store=fake.FakeStore(), rank=place[0], world_size=place[1]
                )
                sys.excepthook = hook
                stack.callback(dist.destroy_process_group)
        yield
