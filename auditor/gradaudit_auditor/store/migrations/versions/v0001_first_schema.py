"""The first schema."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Double, LargeBinary, Text

revision = "0001"
down_revision = None


def _create(name: str, keys: dict[str, Any], values: dict[str, Any], *more: Column[Any]) -> None:
    op.create_table(
        name,
        *(Column(key, kind, primary_key=True, autoincrement=False) for key, kind in keys.items()),
        *(Column(value, kind, nullable=False) for value, kind in values.items()),
        *more,
    )


def upgrade() -> None:
    attempt = {"run_id": Text, "attempt_id": Text}
    _create(
        "runs",
        {"id": Text},
        {"name": Text, "label": Text, "started": Double, "updated": Double},
        Column("ending", Text),
    )
    _create(
        "attempts",
        {"run_id": Text, "id": Text},
        {
            "version": BigInteger,
            "auditor": Text,
            "heard": Double,
            "settings": Text,
            "summary": Text,
        },
    )
    _create("ranks", {**attempt, "rank": BigInteger}, {"payload": LargeBinary})
    _create("models", {**attempt, "model": Text}, {"payload": LargeBinary})
    _create(
        "findings",
        {**attempt, "rank": BigInteger, "id": Text},
        {"revision": BigInteger, "received": Double, "payload": LargeBinary},
    )
    _create(
        "observations",
        {**attempt, "subject": Text, "model": Text, "round": BigInteger},
        {"body": Text},
    )
    _create(
        "incidents",
        {"id": Text, "run_id": Text},
        {"attempt_id": Text, "run_name": Text, "kind": Text, "time": Double, "body": Text},
    )
    _create(
        "host_faults",
        {"run_id": Text, "incident_id": Text, "host": Text, "device": Text},
        {"faults": BigInteger, "time": Double},
    )
    _create("dropped_reports", {"auditor": Text, "reason": Text}, {"total": Double})
    op.create_index("runs_by_start", "runs", ["started"])
    op.create_index("runs_by_name", "runs", ["name", "started"])
    op.create_index("runs_by_update", "runs", ["updated"])
    op.create_index("attempts_by_auditor", "attempts", ["auditor", "heard"])
    op.create_index("incidents_by_time", "incidents", ["time", "id"])
    op.create_index("incidents_by_run", "incidents", ["run_id", "time", "id"])
    op.create_index("incidents_by_name", "incidents", ["run_name", "time", "id"])
    op.create_index("incidents_by_kind", "incidents", ["kind", "time", "id"])
