"""Where the job's files are now: in the same folder, or in another clone of the project."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradaudit import sites
from gradaudit.capsule.errors import CapsuleError
from gradaudit.run_dir.job_record import repository_of


class Checkout:
    """Takes the code under `chosen`; else that of the current folder; else the job's own.

    Only the capsule of a job of this user's `own` is followed to the paths that it names.
    """

    def __init__(
        self, script: str, record: Mapping[str, Any] | None, chosen: Path | None, own: bool
    ) -> None:
        old_script = Path(script)
        root = Path(record["root"]) if record else None
        anchors = [old_script, *map(Path, record["anchors"][1:] if record else ())]
        if chosen is not None and not chosen.is_dir():
            raise CapsuleError(f"--code takes a folder, and there is none at {chosen}")
        folder = Path(os.path.abspath(chosen or Path.cwd()))
        folders = [folder, *filter(None, [None if chosen else repository_of(folder)])]
        matches = (
            _match(anchor, root, each, anchor is old_script)
            for each in folders
            for anchor in anchors
        )
        match = next(filter(None, matches), None)
        if match is None and chosen is not None:
            raise CapsuleError(f"there is no {old_script.name} in {chosen}: the job ran {script}")
        if match is None:
            old = root or old_script.parent
            match = (old, old if own and os.path.isfile(old_script) else folder)
        installed = (Path(each) for each in sys.path if each)
        self._allowed = None if own else [repository_of(folder) or folder, *installed]
        self._old, self._new = match
        # The project's folder as the job had it, and as the replay has it.
        self.old_root = root if root and self._old.is_relative_to(root) else self._old
        self.root = self._moved(self.old_root)
        self.script = self.locate(script)
        recorded = record["import_path"] if record else ()
        path = [*map(self.locate, recorded), self.script.parent, self._new, self.root]
        # The script's folder came first, unless it was run as a module of a package.
        path.insert(0, self.root if record and record["package"] else self.script.parent)
        self.import_path = list(dict.fromkeys(map(str, filter(self.may_run, path))))

    def may_run(self, file: Path) -> bool:
        """Whether it lies in the folder that the user has chosen, or is installed."""
        file = Path(os.path.normpath(file))
        return self._allowed is None or any(map(file.is_relative_to, self._allowed))

    def locate(self, file: str | Path) -> Path:
        """A file outside the project stays where it was, unless it has moved along."""
        moved = self._moved(Path(file))
        inside = Path(file).is_relative_to(self.old_root)
        return moved if inside or os.path.exists(moved) else Path(file)

    def is_of_another_clone(self, file: Path) -> bool:
        # Two clones side by side may both lie under what was taken for the project's folder.
        roots = (self._old, self._new) if self.old_root == self.root else (self.old_root, self.root)
        file, old, new = (Path(os.path.realpath(x)) for x in (file, *roots))
        if old == new or not file.is_relative_to(old):
            return False
        return not file.is_relative_to(new) or old.is_relative_to(new)

    def show(self, file: str | Path) -> str:
        if sites.owner_of(str(file)) == "library":
            return sites.from_its_package(str(file))
        path = Path(file)
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def _moved(self, path: Path) -> Path:
        return Path(os.path.normpath(self._new / os.path.relpath(path, self._old)))


def _match(file: Path, root: Path | None, folder: Path, by_name: bool) -> tuple[Path, Path] | None:
    """The folder of the job's that `folder` stands for, judged by where `file` is found in it."""
    bases = [root] if root and file.is_relative_to(root) else []
    bases += reversed(file.parents[:-1] or file.parents) if by_name else ()
    return next(((b, folder) for b in bases if os.path.isfile(folder / file.relative_to(b))), None)
