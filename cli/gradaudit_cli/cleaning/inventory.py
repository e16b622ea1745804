"""What is stored under `--dir`, by run."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from gradaudit.capsule.folder import CapsuleFolder, Stored
from gradaudit.report.spool import SpoolError, read_spooled, spooled_files, spooled_goodbyes
from gradaudit.run_dir.job_record import read_job_record
from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.queries import Document
from gradaudit_auditor.store.removal import stored_runs
from gradaudit_cli.render.text import timestamp
from gradaudit_cli.store import store_files


@dataclass(slots=True)
class StoredRun:
    """With an empty id, it stands for the files of no known run."""

    id: str
    name: str
    updated: float = 0.0
    running: bool = False
    incidents: set[str] = field(default_factory=set)
    databases: list[Path] = field(default_factory=list)
    capsules: list[Stored] = field(default_factory=list)
    # Findings and goodbyes that no auditor has yet.
    spooled: list[Path] = field(default_factory=list)
    job_records: list[Path] = field(default_factory=list)

    def document(self) -> Document:
        return {
            "id": self.id or None,
            "name": self.name or None,
            "updated": timestamp(self.updated),
            "running": self.running,
            "incidents": len(self.incidents),
            "capsules": len(self.capsules),
            "kept": sum(each.kept for each in self.capsules),
            "capsule_bytes": sum(each.size for each in self.capsules),
            "undelivered": sum(path.suffix != ".goodbye" for path in self.spooled),
        }


@dataclass(slots=True)
class Inventory:
    folder: Path
    runs: dict[str, StoredRun] = field(default_factory=dict)
    # One line for each file that could not be read, and is therefore left alone.
    problems: list[str] = field(default_factory=list)

    def newest_first(self) -> list[StoredRun]:
        return sorted(self.runs.values(), key=lambda run: (-run.updated, run.id))

    def run(self, id: str, name: str, time: float) -> StoredRun:
        run = self.runs.setdefault(id, StoredRun(id, name))
        run.name, run.updated = run.name or name, max(run.updated, time)
        return run


def take_inventory(folder: Path) -> Inventory:
    inventory = Inventory(folder)
    run_of_process: dict[str, str] = {}
    for file in store_files(folder):
        try:
            rows = stored_runs(file)
        except AuditorError as error:
            inventory.problems.append(str(error))
            continue
        for row in rows:
            run = inventory.run(row.id, row.name, row.updated)
            run.running |= row.running
            run.incidents |= row.incidents
            run.databases.append(file)
            run_of_process |= dict.fromkeys(row.processes, row.id)
    for path in spooled_files(folder) + spooled_goodbyes(folder):
        try:
            rank = read_spooled(path).rank
            inventory.run(rank.run_id, rank.run_name, path.stat().st_mtime).spooled.append(path)
            run_of_process[rank.process_id] = rank.run_id
        except FileNotFoundError:
            pass  # Its agent has just delivered it.
        except (SpoolError, OSError) as error:
            inventory.problems.append(str(error))
    for path in folder.glob("job-records/*.json"):
        with contextlib.suppress(FileNotFoundError):
            if record := read_job_record(path):
                run = inventory.run(record["run_id"], record["run"], path.stat().st_mtime)
                run.job_records.append(path)
    for capsule in CapsuleFolder(folder).stored():
        # One with no label is still named after its process.
        id = capsule.label.run_id or run_of_process.get(capsule.name.rpartition("-")[0], "")
        inventory.run(id, capsule.label.run, capsule.written_at).capsules.append(capsule)
    return inventory


def sizes_under(folder: Path) -> dict[str, int]:
    """The bytes of the capsules, of the databases, and of the rest of what gradaudit writes."""

    def size(*parts: str) -> int:
        total = 0
        for path in (path for part in parts for path in (folder / part).rglob("*")):
            with contextlib.suppress(OSError):
                total += os.path.getsize(path) if path.is_file() else 0
        return total

    return {
        "capsules": size("capsules"),
        "database": size("store"),
        "other": size("spool", "capsule-labels", "job-records"),
    }
