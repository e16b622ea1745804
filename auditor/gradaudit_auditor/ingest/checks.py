"""Refuses malformed batches, and makes the names in the rest safe to store."""

import re
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from gradaudit_auditor.config import Limits
from gradaudit_auditor.errors import BadRequestError, LimitError
from gradaudit_protos.v1.ingest_pb2 import Batch, Finding, Rank

MAX_ID_LENGTH = 200
MAX_NAME_LENGTH = 256
# Leaves room to add to a counter within a signed 64-bit column.
MAX_COUNTER = 1 << 62

M = TypeVar("M", bound=Message)

_WORD = re.compile(r"[a-z][a-z0-9_]{0,39}")


def check_id(what: str, value: str) -> None:
    if not value or len(value) > MAX_ID_LENGTH or "\0" in value:
        raise BadRequestError(f"{what} must be 1 to {MAX_ID_LENGTH} characters with no NUL")


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise BadRequestError(f"the message is not a {kind.__name__}") from None


def checked_rank(rank: Rank, limits: Limits) -> Rank:
    """Refuse a rank that is out of range, and make its names safe in place."""
    check_id("a run id", rank.run_id)
    check_id("an attempt id", rank.attempt_id)
    if rank.rank >= rank.world_size:
        raise BadRequestError(f"rank {rank.rank} is outside a world of {rank.world_size}")
    if rank.world_size > limits.ranks:
        raise LimitError(
            "ranks", f"a world of {rank.world_size} exceeds this auditor's {limits.ranks} ranks"
        )
    rank.run_name = clean_name(rank.run_name)
    rank.host = clean_name(rank.host)
    rank.device = clean_name(rank.device)
    for key in sorted(rank.job)[64:]:
        del rank.job[key]
    for key, value in list(rank.job.items()):
        if len(key) > MAX_NAME_LENGTH:
            del rank.job[key]
        elif len(value) > 2048:
            rank.job[key] = value[:2048]
    return rank


def check_batch(batch: Batch, world_size: int) -> None:
    for model in batch.models:
        check_id("a model's key", model.key)
        if max((*model.group_ranks, *model.topology.equal_ranks), default=0) >= world_size:
            raise BadRequestError(f"a model's group has a rank outside a world of {world_size}")
    for finding in batch.findings:
        check_id("a finding's id", finding.id)
        check_finding(finding)
    for progress in batch.progress:
        if max(progress.round, progress.step, *progress.rounds, *progress.steps) > MAX_COUNTER:
            raise BadRequestError("a step or round is out of range")
    for reason in list(batch.dropped):
        if not _WORD.fullmatch(reason):
            count = batch.dropped.pop(reason)
            batch.dropped["other"] = max(count, batch.dropped["other"])


def check_finding(finding: Finding) -> None:
    """Check all but its id."""
    if finding.model:
        check_id("a model's key", finding.model)
    if not _WORD.fullmatch(finding.kind):
        raise BadRequestError("a finding's kind must be a short lower-case word")
    steps = (finding.step, finding.last_step)
    if max(finding.round, finding.last_round, *steps, finding.count) > MAX_COUNTER:
        raise BadRequestError("a finding's step, round or count is out of range")


def clean_name(name: str) -> str:
    """PostgreSQL cannot hold a NUL. Everything else stays as it is, and stays text."""
    return name[:MAX_NAME_LENGTH].replace("\0", "\N{REPLACEMENT CHARACTER}")
