"""What a job may read with the reporting token: its own attempts, and no id that opens another."""

from collections.abc import Collection

from gradaudit_auditor.queries.interface import Document


def own_runs(runs: list[Document], attempts: Collection[str]) -> list[Document]:
    """For runs that have one of these attempts. The counts are those of the whole run."""
    return [
        run
        | {"unknown": [each for each in run["unknown"] if each["attempt"] in attempts]}
        | ({} if run["attempt"] in attempts else {"attempt": None, "poisoned": None})
        for run in runs
    ]


def own_incidents(incidents: list[Document]) -> list[Document]:
    """Without the other runs that may have poisoned a checkpoint."""
    return [
        each | {"poisoned_by": [x for x in each["poisoned_by"] if x["run_id"] == each["run_id"]]}
        for each in incidents
    ]
