"""Builds what agents send."""

from typing import Any

import numpy as np

from gradaudit_protos.v1.ingest_pb2 import (
    ROLE_ORIGIN,
    ROLE_RECEIVED,
    ROLE_SUSPECT,
    Batch,
    Cause,
    Finding,
    LayerHistory,
    Model,
    NearLimit,
    Progress,
    Rank,
    Site,
)

MODEL = "net"
PARAMETERS = ["body.weight", "body.bias", "head.weight"]


class Job:
    """One attempt of a run. Each method gives one rank's batch."""

    def __init__(self, world_size: int = 3, run_id: str = "run", **rank: Any) -> None:
        self.world_size = world_size
        self.run_id = run_id
        self.model = Model(
            key=MODEL, class_name="Net", group_size=world_size, parameter_names=PARAMETERS
        )
        self._rank = {
            "run_id": run_id,
            "run_name": "train",
            "attempt_id": "first",
            "attempt_started": 1.0,
            "world_size": world_size,
            "device": "cpu",
            "stall_seconds": 10,
            "report_seconds": 1,
            "job": {"script": "train.py"},
            **rank,
        }

    def batch(self, rank: int, *items: Finding | Progress, **fields: Any) -> Batch:
        return Batch(
            rank=Rank(**{"rank": rank, "host": f"node-{rank}", **self._rank}),
            models=[self.model],
            findings=[item for item in items if isinstance(item, Finding)],
            progress=[item for item in items if isinstance(item, Progress)],
            **fields,
        )


def finding(kind: str, round: int, **fields: Any) -> Finding:
    defaults = {
        "id": f"{kind}-{round}",
        "revision": 1,
        "severity": "error",
        "role": ROLE_ORIGIN,
        "model": MODEL,
        "step": round,
        "last_round": round,
        "count": 1,
        "time": 1000.0 + round,
        "summary": f"a {kind}",
    }
    return Finding(kind=kind, round=round, **{**defaults, **fields})


def cause(line: int = 15, **fields: Any) -> Cause:
    defaults = {"phase": "backward", "op": "SqrtBackward0", "site": site(line)}
    return Cause(**{**defaults, **fields})


def site(line: int, file: str = "train.py", **fields: Any) -> Site:
    return Site(file=file, line=line, **fields)


def origin(round: int, line: int = 15, **fields: Any) -> Finding:
    defaults = {"cause": cause(line), "verdict": "reproduced", "revision": 2}
    return finding("nonfinite", round, **{**defaults, **fields})


def undiagnosed(round: int, **fields: Any) -> Finding:
    return finding("nonfinite", round, diagnosing=True, **fields)


def received(round: int, **fields: Any) -> Finding:
    return finding("nonfinite", round, role=ROLE_RECEIVED, **fields)


def suspect(round: int, **fields: Any) -> Finding:
    return finding("nonfinite", round, role=ROLE_SUSPECT, **fields)


def spike(round: int, norm: float, usual: float = 1.0) -> Finding:
    evidence = {"norm": norm, "usual_norm": usual}
    return finding("gradient_spike", round, severity="warning", evidence=evidence)


def waiter(round: int, seconds: float = 10, failed: bool = False, **fields: Any) -> Finding:
    evidence = {"waited_seconds": seconds, "collective_failed": failed}
    return finding("rank_stall", round, role=ROLE_RECEIVED, evidence=evidence, **fields)


def progress(
    rounds: range | list[int],
    norms: dict[int, float] | None = None,
    digests: dict[int, int] | None = None,
    **fields: Any,
) -> Progress:
    """Healthy rounds, apart from the norms and digests given."""
    reached = max(rounds) + 1
    defaults = {
        "step": reached,
        "round": reached,
        "local_norms": [(norms or {}).get(number, 1.0) for number in rounds],
        "reduced_norms": [0.5] * len(rounds),
        "weight_digests": [(digests or {}).get(number, 1000 + number) for number in rounds],
    }
    return Progress(model=MODEL, rounds=rounds, **{**defaults, **fields})


def history(weight_norms: np.ndarray, **fields: Any) -> LayerHistory:
    """From a row for each sample and a column for each layer. All else is 1."""
    samples, layers = weight_norms.shape
    numbers = np.ones((samples, 3 * layers + 3), "<f4")
    numbers[:, 1 : 3 * layers : 3] = weight_norms
    defaults = {"modules": [f"layers.{n}" for n in range(layers)], "steps": range(samples)}
    return LayerHistory(numbers=numbers.tobytes(), **{**defaults, **fields})


def growing_layers(count: int) -> LayerHistory:
    names = [f"blocks.{each}" for each in range(count)]
    near = [NearLimit(module=name, dtype="float16", steps_left=900) for name in names]
    numbers = bytes(12 * (count + 1))
    return LayerHistory(modules=names, steps=[0], numbers=numbers, near_limit=near)


def idle(round: int, seconds: float, **fields: Any) -> Progress:
    return Progress(**{"model": MODEL, **fields}, step=round, round=round, idle_seconds=seconds)
