"""Frozen weights, which the first capsule of a run stores and its later ones borrow."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import torch
from torch import Tensor

from gradaudit.capsule.folder import CapsuleFolder

# Below this, a capsule that stands alone is worth more than the space.
_LEAST_BYTES = 1 << 20


def frozen_digest(step: dict[str, Any] | None) -> str:
    """Empty if the step has too little to share."""
    tensors = [step["tensors"][number] for number in step["frozen"]] if step else []
    if sum(each.nbytes for each in tensors) < _LEAST_BYTES:
        return ""
    digest = hashlib.sha256()
    for tensor in tensors:
        dense = tensor.cpu().contiguous()
        digest.update(f"{dense.dtype}{tuple(dense.shape)}".encode())
        if dense.nbytes:
            digest.update((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
    return digest.hexdigest()


def can_be_shared(weight: Tensor) -> bool:
    return weight.layout == torch.strided and not (weight.is_meta or weight.is_quantized)


@contextlib.contextmanager
def holder_of(folder: CapsuleFolder, run_id: str, digest: str) -> Iterator[str]:
    """Yield the capsule that has these weights, or an empty string if the caller is to store them.

    Two origins of one step take turns. Where locks do not work, both store the weights.
    """
    if not digest:
        yield ""
        return
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            lock = stack.enter_context((folder.labels / f"{digest}.lock").open("ab"))
            # A worker that is forked meanwhile would hold it for as long as it lives.
            stack.callback(_release, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
        wanted = (run_id, digest, "")
        labels = ((each.name, each.label) for each in folder.stored())
        yield next((n for n, x in labels if (x.run_id, x.frozen, x.borrows_from) == wanted), "")


def _release(lock: BinaryIO) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_UN)
        os.unlink(lock.name)


def leave_out(step: dict[str, Any]) -> None:
    for number in step["frozen"]:
        step["tensors"][number] = None


def fill_in(step: dict[str, Any], holder: dict[str, Any]) -> None:
    theirs: Sequence[int] = holder["frozen"]
    for number, source in zip(step["frozen"], theirs, strict=True):
        step["tensors"][number] = holder["tensors"][source]
