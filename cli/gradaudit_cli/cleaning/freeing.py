"""Choosing what of a run can go, and removing it."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gradaudit.capsule.folder import CapsuleFolder, Stored
from gradaudit.run_dir.files import PARTIAL_PREFIX, PARTIAL_SUFFIX
from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.store.database import on_local_disk
from gradaudit_auditor.store.removal import remove_runs
from gradaudit_cli.cleaning.inventory import Inventory, StoredRun
from gradaudit_cli.render.text import counted

# No write takes this long, so a partial file of this age was left by a process that died.
_ABANDONED_SECONDS = 3600


@dataclass(slots=True)
class Plan:
    # These go whole: with their incidents, undelivered findings and records.
    runs: list[StoredRun] = field(default_factory=list)
    capsules: list[Stored] = field(default_factory=list)
    # One line for each thing that was chosen and stays.
    left: list[str] = field(default_factory=list)


def plan_for(
    inventory: Inventory, chosen: Sequence[StoredRun], before: float, *, capsules_only: bool
) -> Plan:
    """Take the chosen runs that last reported `before`, or only their capsules of that age."""
    plan = Plan()
    live = {file for run in inventory.runs.values() if run.running for file in run.databases}
    for run in chosen:
        name = f"run {run.name or run.id}" if run.id else "no known run"
        whole = run.updated < before and not capsules_only
        by_the_piece = capsules_only or not run.id
        old = [
            each for each in run.capsules if each.written_at < before and (whole or by_the_piece)
        ]
        if run.running:
            plan.left += [f"{name} is still running"] * bool(whole or old)
            continue
        going = {each.name for each in old if not each.kept}
        going -= {each.label.borrows_from for each in run.capsules if each.name not in going}
        plan.capsules += [each for each in old if each.name in going]
        if kept := sum(each.kept for each in old):
            what = counted(kept, "kept capsule") + (", and so its incidents" if whole else "")
            plan.left.append(f"{name} has {what}: see `gradaudit keep --release`")
        elif len(going) < len(old):
            plan.left.append(f"a capsule of {name} holds the frozen weights of one that stays")
        elif whole and not all(map(on_local_disk, live.intersection(run.databases))):
            # Its writer may be on another machine, whose locks cannot be trusted.
            plan.left.append(f"the incidents of {name} share a database with a job that is running")
        elif whole:
            plan.runs.append(run)
    return plan


def carry_out(plan: Plan, folder: Path) -> list[str]:
    """Return what failed. Capsules go first, since a database needs free space to shrink."""
    failures, capsules = [], CapsuleFolder(folder)
    # One that borrows goes before its lender, in case this is interrupted.
    for capsule in sorted(plan.capsules, key=lambda each: not each.label.borrows_from):
        try:
            capsules.remove(capsule.name, "by `gradaudit clean`")
        except OSError as error:
            failures.append(f"cannot remove {capsule.path}: {error.strerror}")
    for path in (path for run in plan.runs for path in (*run.spooled, *run.job_records)):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            failures.append(f"cannot remove {path}: {error.strerror}")
    _remove_leftovers(folder, {path.parent for run in plan.runs for path in run.spooled})
    by_database = defaultdict(list)
    for run in plan.runs:
        for file in run.databases:
            by_database[file].append(run.id)
    for file, ids in by_database.items():
        try:
            remove_runs(file, ids)
        except AuditorError as error:
            failures.append(str(error))
    return failures


def _remove_leftovers(folder: Path, spools: set[Path]) -> None:
    for path in folder.glob(f"capsules/{PARTIAL_PREFIX}*{PARTIAL_SUFFIX}"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    for path in spools:
        with contextlib.suppress(OSError):
            path.rmdir()
    with contextlib.suppress(OSError):
        CapsuleFolder(folder).forget_old_removals()
