"""Who this process is, and which run and attempt it belongs to."""

import json
import os
import platform
import socket
import time
import uuid
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist

from gradaudit.notebook import script_name
from gradaudit.options import Options
from gradaudit.run_dir.launch import default_run_id, default_run_name
from gradaudit.sites import printable
from gradaudit.torch_internals.distributed import (
    default_store,
    has_process_group,
    rank_and_world_size,
)
from gradaudit_protos.v1.ingest_pb2 import Rank

_RUN_KEY = "gradaudit/run"
_WAIT_SECONDS = 2.0


class RunIdentity:
    """Ranks agree through the c10d store, since the wrappers of two nodes never talk.

    The store can outlive a restart, and nodes count restarts differently. So attempts form a chain
    there: a process that finds its rank taken in the latest attempt begins the next one.
    """

    def __init__(self, options: Options) -> None:
        name = printable(options.name or default_run_name())
        self._run = {"run_id": options.run_id or default_run_id(name), "run_name": name}
        self._attempt = {"attempt_id": uuid.uuid4().hex, "attempt_started": time.time()}
        self._offered = False

    def offer(self) -> None:
        """Call it before a collective that precedes `describe_rank`, where there is one."""
        if self._offered or not has_process_group():
            return
        self._offered = True
        store = default_store()
        if dist.get_rank() == 0:
            store.compare_set(_RUN_KEY, "", json.dumps(self._run))
        latest, next_key = _latest_attempt(store)
        if not latest or store.add(_rank_key(latest), 1) > 1:
            latest = json.loads(store.compare_set(next_key, "", json.dumps(self._attempt)))
            store.add(_rank_key(latest), 1)

    def describe_rank(self, options: Options, device: torch.device) -> Rank:
        self.offer()
        rank, world_size = rank_and_world_size()
        # Only torchrun says. Under `srun` or `mpirun`, every task may have a wrapper of its own.
        on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        host = os.environ.get("GRADAUDIT_HOST") or os.environ.get("NODE_NAME")
        described = Rank(
            process_id=uuid.uuid4().hex,
            rank=rank,
            world_size=world_size,
            host=printable(host or socket.gethostname()),
            device=_device_name(device),
            pid=os.getpid(),
            job=_job(),
            stall_seconds=options.stall_seconds,
            ignores_mismatch=options.ignores("collective_mismatch"),
            node_only=not options.auditor and on_this_node < world_size,
        )
        for field, value in self._agreed().items():
            setattr(described, field, value)
        return described

    def _agreed(self) -> dict[str, object]:
        if rank_and_world_size()[1] == 1:
            return self._run | self._attempt
        store = default_store()
        deadline = time.monotonic() + _WAIT_SECONDS
        while not store.check([_RUN_KEY]) and time.monotonic() < deadline:
            time.sleep(0.01)
        # Where rank 0 audits nothing, the first rank to get here speaks for it.
        run: dict[str, object] = json.loads(store.compare_set(_RUN_KEY, "", json.dumps(self._run)))
        # A rank that died early in the last attempt found its place free, and joined that one.
        latest, _ = _latest_attempt(store)
        if latest:
            store.add(_rank_key(latest), 1)
        return run | (latest or self._attempt)


def _latest_attempt(store: Any) -> tuple[dict[str, object], str]:
    """The end of the chain, if there is a chain, and the key for the attempt after it."""
    latest: dict[str, object] = {}
    key = f"gradaudit/attempt/first-of-{dist.get_world_size()}"
    while store.check([key]):
        latest = json.loads(store.get(key))
        key = f"gradaudit/attempt/after-{latest['attempt_id']}"
    return latest, key


def _rank_key(attempt: dict[str, object]) -> str:
    return f"gradaudit/attempt/{attempt['attempt_id']}/rank-{dist.get_rank()}"


def _device_name(device: torch.device) -> str:
    properties = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    uuid = getattr(properties(device), "uuid", "") if properties else ""
    return f"{device} {uuid}".strip()


def _job() -> dict[str, str]:
    # The script's arguments are left out: they can hold secrets.
    job = {
        "script": printable(script_name()),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "backend": str(dist.get_backend()) if has_process_group() else "none",
    }
    try:
        return job | {"gradaudit": metadata.version("gradaudit")}
    except metadata.PackageNotFoundError:
        return job
