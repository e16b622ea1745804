"""An operator's word that an incident is being seen to, which ends its alert."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from gradaudit_auditor.correlate.incident import timestamp
from gradaudit_auditor.errors import BadRequestError
from gradaudit_auditor.ingest.checks import clean_name
from gradaudit_auditor.stored_json import from_fields

MAX_NOTE_LENGTH = 2000


@dataclass(frozen=True, kw_only=True, slots=True)
class Acknowledgement:
    time: float
    # As the operator's own machine names them. Nothing checks it.
    by: str
    note: str
    # The incident's at that time.
    severity: str

    @classmethod
    def of(cls, incident: Mapping[str, Any], by: str, note: str, now: float) -> "Acknowledgement":
        if incident["severity"] == "info":
            raise BadRequestError(f"incident {incident['id']} is only info, and raises no alert")
        if len(note) > MAX_NOTE_LENGTH:
            raise BadRequestError(f"a note may have {MAX_NOTE_LENGTH:,} characters")
        return cls(time=now, by=clean_name(by), note=note, severity=incident["severity"])

    def covers(self, severity: str) -> bool:
        """A warning that becomes an error is news again."""
        return severity != "info" and self.severity in (severity, "error")

    def document(self) -> dict[str, Any]:
        return {"time": timestamp(self.time), "by": self.by, "note": self.note}

    def dump(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def load(cls, text: str) -> "Acknowledgement":
        return from_fields(cls, json.loads(text))


# By run id, and then by incident id.
Acknowledgements = dict[str, dict[str, Acknowledgement]]
