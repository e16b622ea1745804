"""What a simulated rank says: as much as an agent does."""

import random
import time

import numpy as np

from gradaudit.report.pacing import report_seconds
from gradaudit_protos.v1.ingest_pb2 import (
    ROLE_ORIGIN,
    Cause,
    Evidence,
    Finding,
    LayerHistory,
    Operand,
    Rank,
    Site,
)

STEP_SECONDS = 0.5
PARAMETERS = [f"layers.{n // 10}.part{n % 10}.weight" for n in range(300)]
LAYERS = [f"layers.{n // 10}.part{n % 10}" for n in range(1000)]
RANKS_PER_NODE = 8
MODEL = "model"
# The first rank sends the layers' history this often.
LAYERS_SECONDS = 30


def identity(number: int, world_size: int, run: str = "bench") -> Rank:
    return Rank(
        run_id=run,
        run_name=run,
        attempt_id="first",
        process_id=f"{number:032x}",
        rank=number,
        world_size=world_size,
        host=f"node-{number // RANKS_PER_NODE}",
        device=f"cuda:{number % RANKS_PER_NODE} GPU-{number:032x}",
        job={"script": "train.py", "torch": "2.13.0", "python": "3.11.7"},
        stall_seconds=300,
        report_seconds=report_seconds(world_size),
    )


def layer_history(steps: int, *, growing: str = "", onset: int = 0, seed: int = 0) -> LayerHistory:
    """As large as an agent's gets: 100 samples of 1,000 layers, of which one may grow."""
    at, noise = np.linspace(0, steps - 1, 100).astype(int), np.random.default_rng(seed)
    numbers = noise.lognormal(0, (0.25, 0.003, 0.2), (len(at), len(LAYERS), 3))
    numbers[:, :, 1] *= 1 + 0.3 * at[:, None] / steps
    if growing:
        numbers[:, LAYERS.index(growing), 1] *= np.exp(15 * np.maximum(0, at - onset) / steps)
    of_model = np.stack([2 + 90 / np.sqrt(at + 100), 3e-4 * (1 - at / steps), at * np.nan], axis=1)
    packed = np.hstack([numbers.reshape(len(at), -1), of_model]).astype("<f4").tobytes()
    return LayerHistory(modules=LAYERS, steps=at.tolist(), numbers=packed)


def fault(round: int, line: int, *, diagnosed: bool = True, rank: int = 0) -> Finding:
    """Its id, time, norms, operands and capsule are the rank's own, as a real one's are."""
    finding = Finding(
        id=f"{rank:032x}-{round}",
        revision=1,
        kind="nonfinite",
        severity="error",
        role=ROLE_ORIGIN,
        model=MODEL,
        round=round,
        last_round=round,
        step=round,
        count=1,
        time=time.time(),
        diagnosing=not diagnosed,
        summary="the gradient is not finite",
        evidence=Evidence(parameters=PARAMETERS[:8], norm_history=[random.random()] * 16),
    )
    if diagnosed:
        source = ["        variation = (dx.pow(2) + dy.pow(2)).sqrt().mean()"] * 5
        site = Site(file="/home/user/project/train.py", line=line, function="loss", source=source)
        finding.revision, finding.verdict = 2, "reproduced"
        finding.summary = "sqrt has an infinite slope at 0"
        finding.cause.CopyFrom(Cause(phase="backward", op="SqrtBackward0", site=site))
        finding.evidence.stack.extend(Site(file=site.file, line=n) for n in range(6))
        operand = Operand(name="self", shape=[8, 3, 64], dtype="float32", max=random.random())
        finding.evidence.operands.append(operand)
        finding.evidence.capsule = f"/home/user/project/.gradaudit/capsules/{finding.id}.capsule"
        finding.evidence.why = "The derivative of sqrt(x) is 1 / (2 sqrt(x)), and x was 0."
    return finding
