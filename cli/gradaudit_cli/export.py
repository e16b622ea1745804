"""An incident as a file to pass on, and reading such a file back."""

import contextlib
import html
import json
import re
import shlex
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from gradaudit.capsule.folder import SHARD_SUFFIX, SUFFIX
from gradaudit.run_dir.files import atomic_file
from gradaudit.run_dir.job_record import read_job_record, record_path
from gradaudit_auditor.defaults import complete_incident
from gradaudit_auditor.queries import Document
from gradaudit_cli.errors import Failure

_BEFORE_JSON = "The same, as JSON:"
_BEFORE_JSON_IN_PAGE = '<pre id="json">'
_MAX_TEXT_BYTES = 32 << 20
_UNREADABLE = (zipfile.BadZipFile, EOFError, RuntimeError, zlib.error)


def with_job_record(incident: Document, folder: Path) -> Document:
    """Add the job's arguments, command and commit, which only its `--dir` knows."""
    written = Path(incident["evidence"]["capsule"])
    for place in (folder, *written.parents[1:2]):
        if record := read_job_record(record_path(place, incident["attempt"])):
            known = {
                name: record[name]
                for name in ("arguments", "command", "commit")
                if record.get(name)
            }
            return incident | {"job": incident["job"] | known}
    return incident


def write_export(
    incident: Document, capsules: Sequence[Path], path: Path | None, width: int
) -> Path:
    """Write the explanation and the JSON as text, or with capsules as a zip of all of them.

    The first capsule is the incident's. The other files hold its frozen weights, or its shards.
    """
    from gradaudit_cli.render.explanation import explain

    name = _stem(incident)
    path = path or Path(name + (".zip" if capsules else ".txt"))
    parts = [explain(incident, width).plain]
    if capsules:
        parts.append(
            f"Replay it in a clone of the code with: gradaudit replay {shlex.quote(path.name)}"
        )
    parts += [_BEFORE_JSON, json.dumps(incident, indent=2)]
    text = ("\n\n".join(parts) + "\n").encode(errors="replace")
    with _writing(path) as file:
        if not capsules:
            file.write(text)
        else:
            with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
                archive.writestr(f"{name}.txt", text)
                for capsule in capsules:
                    archive.write(capsule, capsule.name)
    return path


def write_page(incident: Document, page: str, path: Path | None) -> Path:
    path = path or Path(f"{_stem(incident)}.html")
    with _writing(path) as file:
        file.write(page.encode())
    return path


def _stem(incident: Document) -> str:
    return "incident-" + re.sub(r"\W", "_", incident["id"])


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():
        raise Failure(f"cannot write {path}: it is not a regular file")
    try:
        with atomic_file(path) as file:
            yield file
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None


def read_export(path: Path) -> Document:
    """The incident in a text, zip or HTML file that `export` wrote."""
    with _opened(path) as archive, contextlib.ExitStack() as stack:
        if archive is None:
            file = stack.enter_context(path.open("rb"))
            data = file.read(_MAX_TEXT_BYTES)
        elif texts := _members(archive, ".txt"):
            data = stack.enter_context(archive.open(texts[0])).read(_MAX_TEXT_BYTES)
        else:
            raise Failure(f"{path} holds no incident: if it is a capsule, give it to `replay`")
    _, found, document = data.decode(errors="replace").partition(f"\n{_BEFORE_JSON}")
    if _is_page(data):
        _, found, rest = data.decode(errors="replace").partition(_BEFORE_JSON_IN_PAGE)
        document = html.unescape(rest.partition("<")[0])
    try:
        incident = complete_incident(json.loads(document))
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
        incident = {}
    if not incident.get("id"):
        problem = "is damaged: its JSON cannot be read" if found else "is not a file of `export`"
        raise Failure(f"{path} {problem}")
    return incident


def holds_capsule(path: Path) -> bool:
    with _opened(path) as archive:
        return archive is not None and bool(_members(archive, SUFFIX))


@contextlib.contextmanager
def capsule_in(path: Path) -> Iterator[Path]:
    """Yield the capsule of an export, unpacked for as long as that takes, or else `path` itself."""
    with tempfile.TemporaryDirectory(prefix="gradaudit-") as folder:
        with _opened(path) as archive:
            members = _members(archive, SUFFIX) if archive else []
            members += _members(archive, SHARD_SUFFIX) if archive and members else []
            start = _beginning(path)
            if archive is None and (_BEFORE_JSON.encode() in start or _is_page(start)):
                raise Failure(f"{path} has no capsule: ask for an export with --tensors")
            size, free = sum(each.file_size for each in members), shutil.disk_usage(folder).free
            if size > free:
                raise Failure(
                    f"{path} needs {size >> 20:,} MB to unpack, and {tempfile.gettempdir()} has"
                    f" {free >> 20:,} MB: set TMPDIR"
                )
            unpacked = [Path(folder, _file_name(each)) for each in members]
            for member, target in zip(members, unpacked, strict=True):
                assert archive is not None
                with archive.open(member) as packed, target.open("wb") as file:
                    shutil.copyfileobj(packed, file)
        yield unpacked[0] if unpacked else path


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile | None]:
    """None for a file that does not begin like a zip."""
    if not _beginning(path).startswith(b"PK"):
        yield None
        return
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _UNREADABLE as error:
        reason = (
            "a checksum does not match" if "CRC" in str(error) else "it is cut short or garbled"
        )
        raise Failure(f"{path} is damaged: {reason}") from None


def _is_page(start: bytes) -> bool:
    return b"<!doctype html>" in start[:32].lower()


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1 << 16)


def _members(archive: zipfile.ZipFile, suffix: str) -> list[zipfile.ZipInfo]:
    """Packing it again may have put them in a folder, with macOS's `._` files beside them."""
    named = ((_file_name(each), each) for each in archive.infolist())
    return [each for name, each in named if name.endswith(suffix) and not name.startswith(".")]


def _file_name(member: zipfile.ZipInfo) -> str:
    """Without any folder, so that it cannot lead out of the one that it is unpacked in."""
    return re.split(r"[/\\]", member.filename)[-1]
