"""A fault's origin names checkpoints that another rank has written."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from gradaudit.detectors.checkpoints.files import Written
from gradaudit.run_dir.launch import Launch
from gradaudit.torch_internals.distributed import default_store, has_process_group
from gradaudit_protos.v1.ingest_pb2 import Rank

_TO_OTHER_NODES = 64


class Sharing:
    """Within a node through the launch's folder, and from rank 0 through the job's store."""

    def __init__(self) -> None:
        self._from_rank_0 = b"[]"

    def tell(self, written: Sequence[Written], rank: Rank, launch: Launch | None) -> None:
        if launch is not None:
            file = launch.folder / f"{_name(rank)}-{rank.rank}"
            with contextlib.suppress(OSError):
                file.with_suffix(".partial").write_text(json.dumps(written))
                file.with_suffix(".partial").replace(file.with_suffix(".json"))
        if rank.rank == 0 and rank.world_size > 1 and has_process_group():
            with contextlib.suppress(RuntimeError, ValueError):
                store: Any = default_store()
                store.set(f"gradaudit/{_name(rank)}", json.dumps(written[-_TO_OTHER_NODES:]))

    def ask_rank_0(self, rank: Rank) -> None:
        """Only while the job runs: at exit, the process that holds the store may be gone."""
        if rank.rank and has_process_group():
            with contextlib.suppress(RuntimeError, ValueError):
                store: Any = default_store()
                if store.check([key := f"gradaudit/{_name(rank)}"]):
                    self._from_rank_0 = store.get(key)

    def of_peers(self, rank: Rank, launch: Launch | None) -> list[Written]:
        written: list[Written] = []
        with contextlib.suppress(OSError, ValueError, TypeError):
            written += (Written(*each) for each in json.loads(self._from_rank_0))
            for file in launch.folder.glob(f"{_name(rank)}-*.json") if launch else ():
                written += (Written(*each) for each in json.loads(file.read_text()))
        return written


def _name(rank: Rank) -> str:
    return "checkpoints-" + "".join(filter(str.isalnum, rank.attempt_id))
