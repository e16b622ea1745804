"""`--report`."""

import contextlib
import json
import os
import time
import uuid
from pathlib import Path

from gradaudit.options import Options
from gradaudit.run_dir.files import atomic_file
from gradaudit_auditor.queries import Document
from gradaudit_cli.render.text import say, timestamp
from gradaudit_cli.wrapper.outcome import UNFINISHED, Outcome

UNKNOWN_KIND = "outcome_unknown"


def outdate_report(path: Path | None, options: Options) -> None:
    """If this wrapper is killed, an earlier launch's report must not pass for this one's."""
    if path is not None and os.path.isfile(path) and not _is_own_output(path):
        summary = "the job has not ended, or its wrapper was killed"
        write_report(path, Outcome.unknown_since(UNFINISHED, summary), options)


def write_report(path: Path | None, outcome: Outcome, options: Options) -> None:
    if path is None:
        return
    data = json.dumps(_entries(outcome, options), indent=2).encode() + b"\n"
    try:
        if path.exists() and not path.is_file():
            _write_to_pipe(path, data)
            return
        umask = os.umask(0o077)
        os.umask(umask)
        with atomic_file(path.resolve()) as file:
            os.fchmod(file.fileno(), 0o666 & ~umask)
            file.write(data)
    except OSError as error:
        say(f"cannot write the report {path}: {error.strerror}; go by this output instead")
        with contextlib.suppress(OSError):
            if path.is_file() and not (path.is_symlink() or _is_own_output(path)):
                path.unlink()  # It is an earlier launch's.


def _entries(outcome: Outcome, options: Options) -> list[Document]:
    """A report that a script could take for an all-clear gets an entry that says otherwise."""
    if not outcome.unknown:
        return outcome.incidents
    entries = outcome.incidents
    if not any(each["severity"] == "error" for each in entries):
        entries = [*entries, _unknown_entry(outcome, options)]
    return [each | {"unknown": outcome.unknown} for each in entries]


def _unknown_entry(outcome: Outcome, options: Options) -> Document:
    from gradaudit_auditor.defaults import complete_incident

    reasons = dict.fromkeys(entry["summary"] for entry in outcome.unknown)
    return complete_incident(
        {
            "id": uuid.uuid4().hex[:12],
            "run": options.name,
            "run_id": options.run_id,
            "kind": UNKNOWN_KIND,
            "severity": "warning",
            "time": timestamp(time.time()),
            "summary": "; ".join(reasons),
        }
    )


def _is_own_output(path: Path) -> bool:
    """Such as /dev/stdout, while that is redirected to a file."""
    with contextlib.suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(number)) for number in (1, 2))
    return False


def _write_to_pipe(path: Path, data: bytes) -> None:
    """A pipe that nobody reads is an error, where a plain `open` would wait for ever."""
    with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as pipe:
        os.set_blocking(pipe.fileno(), True)
        pipe.write(data)
