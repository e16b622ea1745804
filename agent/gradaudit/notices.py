"""Telling the user what is not audited, so that silence is never taken for health."""

import contextlib
import os

from gradaudit.guard import ERRORS, log
from gradaudit.run_dir.launch import Launch

_said: set[str] = set()


def declined() -> list[str]:
    return sorted(_said)


def decline(reason: str) -> None:
    """Say once why something is not audited. Training goes on."""
    if reason not in _said:
        _said.add(reason)
        if launch := Launch.from_env():
            with contextlib.suppress(OSError):  # The reporter passes it on too.
                launch.decline(reason)
        elif os.environ.get("LOCAL_RANK", "0") == "0":
            log.warning("gradaudit: %s", reason)


def mention(text: str) -> None:
    """Say something that leaves no gap in the audit, such as that a frozen model needs none."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        log.warning("gradaudit: %s", text)


ERRORS.on_device_failure = lambda: decline("the device has failed, so the last step is not audited")
