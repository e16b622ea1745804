"""Who this process is, and which run and attempt it belongs to."""

import json
import os
import platform
import socket
import sys
import time
import uuid
from importlib import metadata

import torch
import torch.distributed as dist

from gradaudit.launch import default_run_id, default_run_name
from gradaudit.options import Options
from gradaudit.sites import printable
from gradaudit.torch_internals.distributed import default_store
from gradaudit_protos.v1.ingest_pb2 import Rank

_KEY = "gradaudit/run"
_WAIT_SECONDS = 2.0


class RunIdentity:
    """Rank 0 names the run through the c10d store, since the wrappers of two nodes never talk."""

    def __init__(self, options: Options) -> None:
        name = printable(options.name or default_run_name())
        self._options = options
        self._own = {
            "run_id": options.run_id or default_run_id(name),
            "run_name": name,
            "attempt_id": uuid.uuid4().hex,
            "attempt_started": time.time(),
        }
        self._offered = False

    def offer(self) -> None:
        """Call it before DDP's constructor, whose collectives then order it before the reads."""
        if not self._offered and dist.is_initialized() and dist.get_rank() == 0:
            self._offered = True
            default_store().set(_key(), json.dumps(self._own))

    def describe_rank(self, device: torch.device, *, embedded: bool) -> Rank:
        self.offer()
        world_size = dist.get_world_size()
        on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        host = os.environ.get("GRADAUDIT_HOST") or os.environ.get("NODE_NAME")
        rank = Rank(
            process_id=uuid.uuid4().hex,
            rank=dist.get_rank(),
            world_size=world_size,
            host=printable(host or socket.gethostname()),
            device=_device_name(device),
            pid=os.getpid(),
            job=_job(),
            stall_seconds=self._options.stall_seconds,
            report_seconds=max(1.0, world_size / 1100),
            node_only=embedded and on_this_node < world_size,
        )
        for field, value in self._agreed().items():
            setattr(rank, field, value)
        return rank

    def _agreed(self) -> dict[str, object]:
        if self._offered:
            return self._own
        store = default_store()
        deadline = time.monotonic() + _WAIT_SECONDS
        while not store.check([_key()]) and time.monotonic() < deadline:
            time.sleep(0.01)
        # Where rank 0 audits nothing, the first rank to get here speaks for it.
        agreed: dict[str, object] = json.loads(store.compare_set(_key(), "", json.dumps(self._own)))
        return agreed


def _key() -> str:
    """The store outlives a restart, and only DDP's constructor orders rank 0's write first."""
    single_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    return f"{_KEY}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}" if single_node else _KEY


def _device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    return f"{device} {getattr(torch.cuda.get_device_properties(device), 'uuid', '')}".strip()


def _job() -> dict[str, str]:
    # The script's arguments are left out: they can hold secrets.
    job = {
        "script": printable(sys.argv[0]),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "backend": str(dist.get_backend()),
    }
    try:
        return job | {"gradaudit": metadata.version("gradaudit")}
    except metadata.PackageNotFoundError:
        return job
