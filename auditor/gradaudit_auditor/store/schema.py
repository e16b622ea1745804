"""The tables. A change here needs a migration and a new `REVISION`.

Ranks, models, findings and observations are the facts. Incidents and host faults are derived from
them, and are rewritten in the transaction that changes them.

A query never migrates, so it must do without any table or column that an older revision lacks.
`tests/released` holds it to that. Most new facts need neither: they go into the JSON columns.
"""

from collections.abc import Collection
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Double,
    Index,
    LargeBinary,
    MetaData,
    Table,
    Text,
    bindparam,
)

REVISION = "0001"
VERSION_TABLE = "gradaudit_version"

# Subjects of `observations` that queries read. A release passes over those that it does not know.
LAYERS, NORMS, ROLL_CALL = "layers", "norms", "roll_call"

metadata = MetaData()


def among(column: ColumnElement[str], values: Collection[str]) -> ColumnElement[bool]:
    """The values are written into the statement, which takes only so many parameters."""
    return column.in_(bindparam(None, list(values), expanding=True, literal_execute=True))


def _key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, nullable=False)


runs = Table(
    "runs",
    metadata,
    _key("id"),
    # Empty while only its end has been reported.
    _required("name"),
    # Its `run` label in metrics.
    _required("label"),
    # Both on the auditor's clock.
    _required("started", Double),
    _required("updated", Double),
    Column("ending", Text),
    Index("runs_by_start", "started"),
    Index("runs_by_name", "name", "started"),
    Index("runs_by_update", "updated"),
)

attempts = Table(
    "attempts",
    metadata,
    _key("run_id"),
    _key("id"),
    # Rises with each change of the facts, so that a writer notices another's.
    _required("version", BigInteger),
    _required("auditor"),
    _required("heard", Double),
    # JSON, both.
    _required("settings"),
    _required("summary"),
    Index("attempts_by_auditor", "auditor", "heard"),
)

ranks = Table(
    "ranks",
    metadata,
    _key("run_id"),
    _key("attempt_id"),
    _key("rank", BigInteger),
    # A `Batch` with no findings.
    _required("payload", LargeBinary),
)

models = Table(
    "models",
    metadata,
    _key("run_id"),
    _key("attempt_id"),
    _key("model"),
    _required("payload", LargeBinary),
)

findings = Table(
    "findings",
    metadata,
    _key("run_id"),
    _key("attempt_id"),
    _key("rank", BigInteger),
    _key("id"),
    _required("revision", BigInteger),
    _required("received", Double),
    _required("payload", LargeBinary),
)

observations = Table(
    "observations",
    metadata,
    _key("run_id"),
    _key("attempt_id"),
    _key("subject"),
    _key("model"),
    _key("round", BigInteger),
    _required("body"),
)

incidents = Table(
    "incidents",
    metadata,
    _key("id"),
    _key("run_id"),
    _required("attempt_id"),
    _required("run_name"),
    _required("kind"),
    _required("time", Double),
    _required("body"),
    Index("incidents_by_time", "time", "id"),
    Index("incidents_by_run", "run_id", "time", "id"),
    Index("incidents_by_name", "run_name", "time", "id"),
    Index("incidents_by_kind", "kind", "time", "id"),
)

host_faults = Table(
    "host_faults",
    metadata,
    _key("run_id"),
    _key("incident_id"),
    _key("host"),
    _key("device"),
    _required("faults", BigInteger),
    _required("time", Double),
)

# Totals that outlive the runs they came from.
dropped_reports = Table(
    "dropped_reports",
    metadata,
    _key("auditor"),
    _key("reason"),
    _required("total", Double),
)
