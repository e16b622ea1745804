"""Finding an incident's capsule, or saying what became of it."""

import os
from dataclasses import dataclass
from pathlib import Path

from gradaudit.capsule.folder import CapsuleFolder, Stored, fault_of, shards_in
from gradaudit_auditor.queries import Document
from gradaudit_cli.errors import Failure
from gradaudit_cli.export import with_job_record
from gradaudit_cli.render.brief import step_name
from gradaudit_cli.render.text import timestamp


@dataclass(frozen=True, slots=True)
class Found:
    folder: CapsuleFolder
    path: Path
    # Says so if it stands in for the incident's first capsule.
    remark: str = ""

    @property
    def lender(self) -> Path | None:
        """The capsule that holds this one's frozen weights."""
        name = self.folder.label(self.path.stem).borrows_from
        return self.folder.path(Path(name).name) if name else None

    @property
    def shards(self) -> list[Path]:
        return shards_in(self.folder.capsules, self.folder.label(self.path.stem).shards)


def find_capsule(incident: Document, folder: Path) -> Found:
    """Look in `folder`, to which it may have been moved or copied, and where the rank wrote it."""
    written = Path(incident["evidence"]["capsule"])
    # The path is a rank's word, and must not get some other file exported.
    original = CapsuleFolder.holding(written)
    places = list(filter(None, (CapsuleFolder(folder.absolute()), original)))
    for place in places if original else ():
        if os.path.isfile(path := place.path(written.stem)):
            return Found(place, path)
    absence = f"incident {incident['id']} has no capsule"
    if original:
        absence = _why_absent(incident, written, places)
    for place in places:
        if others := [each for each in place.stored() if _belongs_to(incident, each)]:
            other = min(others, key=lambda each: _preference(incident, each))
            when = step_name(other.label.step, other.label.global_step)
            remark = f"using the capsule of the same fault at {when} on rank {other.label.rank}"
            return Found(place, other.path, f"{remark}, since {absence}" if original else remark)
    raise Failure(absence)


def replay_lines(incident: Document, folder: Path, source: str) -> list[str]:
    """What `show` offers. `source` holds the flags with which a command finds the incident."""
    try:
        found = find_capsule(incident, folder)
    except Failure as absence:
        return [f"not possible: {absence}"] if incident["evidence"]["capsule"] else []
    kept = "its capsule is kept" if found.folder.is_kept(found.path.stem) else ""
    commands = replay_commands(with_job_record(incident, folder), incident["id"] + source)
    alone = found.folder.label(found.path.stem).has_its_step
    return [*commands[0 if alone else -1 :], found.remark, kept]


def replay_commands(incident: Document, target: str) -> list[str]:
    """The one that needs only the code, and then the one that runs the job's own command."""
    command = incident["job"].get("command")
    plain = f"gradaudit replay {target}"
    return [plain, f"{plain} -- {command}"] if command else [plain]


def _why_absent(incident: Document, written: Path, places: list[CapsuleFolder]) -> str:
    for label in (place.label(written.stem) for place in places):
        if label.removed_at:
            return (
                f"its capsule was removed at {timestamp(label.removed_at)} {label.removed_because}"
            )
    if any(place.label(written.stem).run_id for place in places):
        return f"its capsule {written} was removed or moved, and not by gradaudit"
    host = next(iter(incident["origin_hosts"]), "the rank's machine")
    return f"the capsule {written} is not here: it was written on {host}, or has expired"


def _belongs_to(incident: Document, capsule: Stored) -> bool:
    cause, label = incident["cause"], capsule.label
    site = cause["site"] or {"file": "", "line": 0}
    names = (cause[key] or "" for key in ("phase", "op", "module"))
    fault = fault_of(next(names), next(names), next(names), site["file"], site["line"])
    ranks = {rank for each in (incident, *incident["recurrences"]) for rank in each["origin_ranks"]}
    same = (label.run_id, label.fault) == (incident["run_id"], fault)
    return same and bool(fault) and label.rank in ranks


def _preference(incident: Document, capsule: Stored) -> tuple[bool, bool, float]:
    return not capsule.kept, capsule.label.attempt != incident["attempt"], capsule.written_at
