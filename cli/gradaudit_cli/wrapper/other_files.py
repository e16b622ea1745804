"""What the other files of the embedded store know about this node's incidents.

A requeued job may land on another node, whose auditor knows nothing of the earlier attempts.
"""

import contextlib
from pathlib import Path

from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.queries import Document, open_files
from gradaudit_cli.store import checked_files

_LINKS = ("attempt_number", "repeat_of", "poisoned_by")


class OtherFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # By id, and whether its diagnosis was still to come.
        self._links: dict[tuple[str, bool], Document] = {}

    def link(self, incidents: list[Document]) -> list[Document]:
        """The files are read only when there is a new incident. A damaged one costs the links."""
        new = [each for each in incidents if _key(each) not in self._links]
        found: dict[str, Document] = {}
        with contextlib.suppress(AuditorError, OSError):
            if new and len(paths := checked_files(self._folder).sound) > 1:
                with open_files(paths) as store:
                    for run_id in {each["run_id"] for each in new}:
                        found |= {each["id"]: each for each in store.all_incidents(run_id=run_id)}
        for incident in new:
            whole = found.get(incident["id"], {})
            self._links[_key(incident)] = {name: whole[name] for name in _LINKS if whole.get(name)}
        return [incident | self._links[_key(incident)] for incident in incidents]


def _key(incident: Document) -> tuple[str, bool]:
    return incident["id"], incident["diagnosing"]
