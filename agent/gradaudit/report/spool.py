"""Findings on disk, from when they are made until an auditor has committed them.

Each is one file, `spool/<process id>/<finding id>.finding`: the line `gradaudit spool 1`, a
big-endian CRC-32 of the rest, and a `Batch` with the rank, its models and the finding. A `.held`
file is a finding that stands only if its process dies before it can withdraw it. A `.goodbye` file
is the process's last batch, which says how many findings it made.
"""

import contextlib
import shlex
import zlib
from collections.abc import Iterable
from pathlib import Path

from google.protobuf.message import DecodeError

from gradaudit.run_dir.files import write_atomically
from gradaudit.run_dir.gitignore import make_ignored_folder
from gradaudit_protos.v1.ingest_pb2 import Batch

_MAGIC = b"gradaudit spool 1\n"
_MAX_FILE_BYTES = 4 << 20


class SpoolError(ValueError):
    """A spool file cannot be read."""


class Spool:
    """One process's part of the spool."""

    def __init__(self, folder: Path, process_id: str) -> None:
        self._folder = folder / "spool" / process_id

    def put(self, batch: Batch, *, held: bool = False) -> None:
        """Store a batch of one finding, in place of its earlier revision."""
        finding_id = batch.findings[0].id
        self._write(self._path(finding_id, held), batch)
        self._path(finding_id, not held).unlink(missing_ok=True)

    def put_goodbye(self, batch: Batch) -> None:
        self._write(self._folder / "last.goodbye", batch)

    def remove(self, finding_id: str) -> None:
        for held in (False, True):
            self._path(finding_id, held).unlink(missing_ok=True)

    def close(self) -> None:
        """Remove the process's folder if nothing is left in it."""
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _write(self, path: Path, batch: Batch) -> None:
        make_ignored_folder(self._folder.parent)
        write_atomically(path, _framed(batch.SerializeToString()))

    def _path(self, finding_id: str, held: bool) -> Path:
        return self._folder / f"{finding_id}.{'held' if held else 'finding'}"


def spooled_files(
    folder: Path, process_ids: Iterable[str] = ("*",), *, held: bool = True
) -> list[Path]:
    """List what waits under `--dir`. Pass `held=False` while the processes may be alive."""
    suffixes = ("finding", "held") if held else ("finding",)
    patterns = [f"spool/{process}/*.{suffix}" for process in process_ids for suffix in suffixes]
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def spooled_goodbyes(folder: Path, process_ids: Iterable[str] = ("*",)) -> list[Path]:
    return sorted(path for each in process_ids for path in folder.glob(f"spool/{each}/*.goodbye"))


def deliver_command(folder: Path, auditor: str = "") -> str:
    """What sends this spool on, when it is pasted into a shell in any working folder."""
    to = ["--auditor", auditor] if auditor else []
    return shlex.join(["gradaudit", "deliver", "--dir", str(folder.absolute()), *to])


def read_spooled(path: Path) -> Batch:
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES)
    try:
        batch = Batch.FromString(_unframed(data, str(path)))
    except DecodeError as error:
        raise SpoolError(f"{path} is damaged: {error}") from None
    for progress in batch.progress:
        if progress.HasField("spooled_copy"):
            whole = progress.spooled_copy.SerializeToString()
            progress.ParseFromString(whole)
    return batch


def _framed(payload: bytes) -> bytes:
    return _MAGIC + zlib.crc32(payload).to_bytes(4, "big") + payload


def _unframed(data: bytes, source: str) -> bytes:
    if not data.startswith(_MAGIC):
        raise SpoolError(f"{source} is not a spool file of a format that this release knows")
    checksum, payload = data[len(_MAGIC) :][:4], data[len(_MAGIC) + 4 :]
    if zlib.crc32(payload).to_bytes(4, "big") != checksum:
        raise SpoolError(f"{source} is damaged: its checksum does not match")
    return payload
