"""How a run's latest attempt was started."""

from pathlib import Path

from gradaudit.run_dir.job_record import read_job_record, record_path
from gradaudit_auditor.queries import Document, Queries


def how_started(queries: Queries, run: Document, folder: Path) -> dict[str, str]:
    """Only `folder`, if it is the job's `--dir`, knows the arguments and the commit."""
    ranks = queries.ranks(run["id"]) or {"job": {}, "devices": []}
    kinds = sorted({device.partition(":")[0] for device in ranks["devices"] if device})
    facts = {**ranks["job"], "ranks": str(run["world_size"]), "device": ", ".join(kinds)}
    record = read_job_record(record_path(folder, run["attempt"]))
    return {name: record.get(name, "") for name in ("arguments", "commit") if record} | facts
