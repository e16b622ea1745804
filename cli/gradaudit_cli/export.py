"""An incident as a file to pass on."""

import json
import re
import zipfile
from pathlib import Path

from gradaudit.files import atomic_file
from gradaudit_auditor.queries import Document
from gradaudit_cli.errors import Failure


def find_capsule(incident: Document, folder: Path) -> Path:
    """Return the capsule where its rank wrote it, or in `folder` if that has been moved."""
    written = Path(incident["evidence"]["capsule"])
    # The path is a rank's word, and must not get some other file exported.
    if written.parent.name != "capsules":
        raise Failure(f"incident {incident['id']} has no capsule")
    for path in (written, folder / "capsules" / written.name):
        if path.is_file():
            return path
    host = next(iter(incident["origin_hosts"]), "the rank's machine")
    raise Failure(f"the capsule {written} is not here: it was written on {host}, or has expired")


def write_export(incident: Document, capsule: Path | None, path: Path | None, width: int) -> Path:
    """Write the explanation and the JSON as text, or with a capsule as a zip of both."""
    from gradaudit_cli.render.explanation import explain

    name = "incident-" + re.sub(r"\W", "_", incident["id"])
    path = path or Path(name + (".zip" if capsule else ".txt"))
    without_capsule = incident | {"evidence": incident["evidence"] | {"capsule": ""}}
    parts = [explain(without_capsule, width).plain]
    if capsule:
        parts.append(f"Replay it beside the model's code with: gradaudit replay {capsule.name}")
    parts += ["The same, as JSON:", json.dumps(incident, indent=2)]
    text = ("\n\n".join(parts) + "\n").encode()
    if path.exists() and not path.is_file():
        raise Failure(f"cannot write {path}: it is not a regular file")
    try:
        with atomic_file(path) as file:
            if capsule is None:
                file.write(text)
            else:
                with zipfile.ZipFile(file, "w") as archive:
                    archive.writestr(f"{name}.txt", text)
                    archive.write(capsule, capsule.name)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None
    return path
