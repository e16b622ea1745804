"""When a rank reports its progress."""

import zlib

from gradaudit_protos.v1.ingest_pb2 import Rank

_REPORTS_PER_SECOND = 1100
_LONGEST_SECONDS = 60.0


def report_seconds(world_size: int) -> float:
    """The longest gap between two reports: a second, or more in a large world."""
    return min(max(1.0, world_size / _REPORTS_PER_SECOND), _LONGEST_SECONDS)


def next_report(rank: Rank, now: float) -> float:
    """When progress is next due, on the monotonic clock.

    A node's ranks get the same answer, so that their wrapper can send their progress together.
    """
    interval = 0.95 * rank.report_seconds
    phase = zlib.crc32(rank.host.encode()) / 2**32 * interval
    return now + interval - (now - phase) % interval
