"""The capsules under `--dir`, and what is known of each without opening it. It needs no torch.

`capsules/NAME.capsule` is described by `capsule-labels/NAME.json`, which outlives it to say why it
went. Beside a label, the empty files `NAME.kept` and `NAME.replayed` record what the user did, and
`NAME.shown` what replays have shown. A large sharded model has a `.shard` file from each rank.
"""

import contextlib
import dataclasses
import json
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gradaudit.run_dir.files import write_atomically
from gradaudit.run_dir.gitignore import make_ignored_folder

SUFFIX, SHARD_SUFFIX = ".capsule", ".shard"
_REMEMBERED_REMOVALS = 1000
# A capsule is named after its finding: the process's id, and a count.
_FINDING_ID = re.compile(r"[0-9a-f]{32}-\d+")


@dataclass(frozen=True, kw_only=True, slots=True)
class Label:
    """A capsule of release 0.1 has none, and gets these defaults."""

    run_id: str = ""
    run: str = ""
    attempt: str = ""
    rank: int = -1
    step: int = -1
    global_step: int | None = None
    # Equal for the recurrences of one fault. Empty when its cause is unknown.
    fault: str = ""
    # The capsule that holds its frozen weights, if an earlier release has saved it without them.
    borrows_from: str = ""
    # It can be replayed without the user's command.
    has_its_step: bool = True
    # The name of the files in which the ranks have saved their pieces of the weights.
    shards: str = ""
    # The inode of the folder that it was written to, which a copy of that folder does not share.
    written_in: int = 0
    removed_at: float = 0.0
    removed_because: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Stored:
    name: str
    path: Path
    label: Label
    size: int
    written_at: float
    replayed_at: float
    kept: bool


def fault_of(phase: str, op: str, module: str, file: str, line: int) -> str:
    return json.dumps([phase, op, module, file, line]) if phase or op else ""


class CapsuleFolder:
    def __init__(self, folder: Path) -> None:
        self.capsules = folder / "capsules"
        self.labels = folder / "capsule-labels"

    @classmethod
    def holding(cls, capsule: Path) -> "CapsuleFolder | None":
        """None for a file that has been copied elsewhere."""
        parent = capsule.absolute().parent
        return (
            cls(parent.parent) if parent.name == "capsules" and capsule.suffix == SUFFIX else None
        )

    def path(self, name: str) -> Path:
        return self.capsules / f"{name}{SUFFIX}"

    def shard_path(self, name: str, rank: int) -> Path:
        return self.capsules / f"{name}.{rank}{SHARD_SUFFIX}"

    def make(self) -> None:
        make_ignored_folder(self.capsules)
        make_ignored_folder(self.labels)

    def stored(self) -> list[Stored]:
        """Those that a rank wrote, oldest first. Any other file is the user's."""
        found = []
        for path in self.capsules.glob(f"*{SUFFIX}"):
            if not ((label := self.label(path.stem)).run_id or _FINDING_ID.fullmatch(path.stem)):
                continue
            with contextlib.suppress(FileNotFoundError):  # Another job has just removed it.
                status = path.stat()
                found.append(
                    Stored(
                        name=path.stem,
                        path=path,
                        label=label,
                        size=status.st_size + _size(shards_in(self.capsules, label.shards)),
                        written_at=status.st_mtime,
                        replayed_at=_modified(self._marker(path.stem, "replayed")),
                        kept=self.is_kept(path.stem),
                    )
                )
        return sorted(found, key=lambda each: (each.written_at, each.name))

    def label(self, name: str) -> Label:
        try:
            fields = json.loads(self._marker(name, "json").read_bytes())
            return Label(
                **{f.name: fields[f.name] for f in dataclasses.fields(Label) if f.name in fields}
            )
        except (OSError, ValueError, TypeError):
            return Label()

    def write_label(self, name: str, label: Label) -> None:
        make_ignored_folder(self.labels)
        write_atomically(self._marker(name, "json"), json.dumps(dataclasses.asdict(label)).encode())

    def is_kept(self, name: str) -> bool:
        return os.path.exists(self._marker(name, "kept"))

    def keep(self, name: str, wanted: bool) -> None:
        if wanted:
            make_ignored_folder(self.labels)
            self._marker(name, "kept").touch()
        else:
            self._marker(name, "kept").unlink(missing_ok=True)

    def note_replayed(self, name: str) -> None:
        with contextlib.suppress(OSError):  # The folder may be somebody else's.
            self._marker(name, "replayed").touch()

    def shown(self, name: str) -> list[str]:
        """What the replays that reproduced its fault have shown to be harmless, or to arrive."""
        try:
            return self._marker(name, "shown").read_text().splitlines()
        except (OSError, ValueError):
            return []

    def note_shown(self, name: str, keys: Iterable[str]) -> None:
        text = "\n".join(sorted({*self.shown(name), *keys}))
        with contextlib.suppress(OSError):
            make_ignored_folder(self.labels)
            write_atomically(self._marker(name, "shown"), text.encode())

    def remove(self, name: str, reason: str) -> None:
        """`reason` completes "it was removed", as in `by gradaudit clean`."""
        label = self.label(name)
        # The file goes first, since a full disk has no room for the label before that.
        self.path(name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            if label.shards and all(each.label.shards != label.shards for each in self.stored()):
                for shard in shards_in(self.capsules, label.shards):
                    shard.unlink(missing_ok=True)
            for kind in ("replayed", "shown"):
                self._marker(name, kind).unlink(missing_ok=True)
            self.write_label(
                name, dataclasses.replace(label, removed_at=time.time(), removed_because=reason)
            )

    def forget_old_removals(self) -> None:
        ours = (each for each in self.labels.glob("*.json") if _FINDING_ID.fullmatch(each.stem))
        labels = (each for each in ours if not self.path(each.stem).exists())
        for path in sorted(labels, key=_modified)[:-_REMEMBERED_REMOVALS]:
            path.unlink(missing_ok=True)

    def _marker(self, name: str, kind: str) -> Path:
        return self.labels / f"{name}.{kind}"


def shards_in(folder: Path, name: str) -> list[Path]:
    return sorted(folder.glob(f"{name}.*{SHARD_SUFFIX}")) if name.isalnum() else []


def _size(paths: Iterable[Path]) -> int:
    return sum(each.stat().st_size for each in paths)


def is_own(capsule: Path) -> bool:
    """Whether a job of this user's wrote it, in the folder where it still lies."""
    if (folder := CapsuleFolder.holding(capsule)) is None:
        return False
    try:
        owners = {each.stat().st_uid for each in (capsule, folder.capsules)}
        in_place = folder.label(capsule.stem).written_in == folder.capsules.stat().st_ino
    except OSError:
        return False
    return in_place and owners == {os.getuid()}


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0
