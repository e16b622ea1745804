"""The stored histories of a run's layers, as documents."""

import json
from collections.abc import Sequence

from gradaudit_auditor.correlate.layers import Layers, most_unusual_first
from gradaudit_auditor.queries.interface import Document
from gradaudit_auditor.stored_json import from_fields


def layer_documents(attempts: list[str], rows: Sequence[tuple[str, str, str]]) -> list[Document]:
    """`attempts` are oldest first, and each row is an attempt, a model and a stored history."""
    latest = next((each for each in reversed(attempts) if any(r[0] == each for r in rows)), None)
    bodies = {model: body for attempt, model, body in sorted(rows) if attempt == latest}
    return most_unusual_first(
        [
            document | {"model": model}
            for model, body in bodies.items()
            for document in from_fields(Layers, json.loads(body)).documents()
        ]
    )
