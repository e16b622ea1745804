"""Keeping `--dir` out of git, since capsules hold batches and weights."""

import contextlib
import os
from pathlib import Path

from gradaudit.run_dir.files import make_private_folder

_OURS = frozenset({"capsules", "capsule-labels", "job-records", "spool", "store"})
_RULE = "# Written by gradaudit.\n*\n"


def make_ignored_folder(folder: Path) -> None:
    """Make one of the folders under `--dir`. Files of the user's beside it stay in git's sight."""
    make_private_folder(folder)
    with contextlib.suppress(OSError):
        top = folder.parent / ".gitignore"
        if top.exists() and top.read_bytes() in (_RULE.encode(), b""):
            return
        only_ours = _OURS.issuperset(os.listdir(folder.parent)) and not folder.parent.samefile(".")
        with (top if only_ours else folder / ".gitignore").open("x") as file:
            file.write(_RULE)
