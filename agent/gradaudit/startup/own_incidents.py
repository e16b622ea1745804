"""A process's own findings as incidents, for `handle.incidents`. No auditor has to run."""

import time
from collections.abc import Iterable
from typing import Any

from gradaudit_auditor.in_memory import InMemory
from gradaudit_protos.v1.ingest_pb2 import Batch, RunEnd


def incidents_of(batches: Iterable[Batch]) -> list[dict[str, Any]]:
    now = time.time()
    return InMemory(((now, each) for each in batches), now, RunEnd()).incidents
