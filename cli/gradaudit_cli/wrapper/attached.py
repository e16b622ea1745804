"""A process of the job in which the agent audits a model."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class Attached:
    run_id: str
    run_name: str
    attempt_id: str
    process_id: str
    rank: int
    world_size: int
    pid: int
    agent_errors: int = 0
