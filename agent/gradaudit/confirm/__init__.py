"""`gradaudit replay ID -- COMMAND`: the faulty step, as the first of the user's own script.

This runs in each Python process of that command. `docs/confirming.md` says what the script gets.
"""

from pathlib import Path

from gradaudit.capsule.errors import CapsuleError
from gradaudit.capsule.file_guard import FileGuard
from gradaudit.confirm.channel import Channel
from gradaudit.hooks.imports import when_imported


def begin(launch: str) -> None:
    """Call it before the script's first line, and after the agent has asked to be installed."""
    channel = Channel(Path(launch))
    files = FileGuard(channel.files, allows_programs=True)
    files.begin()
    when_imported("torch", lambda: _begin_trial(channel, files))


def _begin_trial(channel: Channel, files: FileGuard) -> None:
    try:
        from gradaudit.confirm.trial import Trial

        Trial(channel, files).begin()
    except CapsuleError as error:
        channel.give_up(str(error))
    except Exception as error:  # The script must not go on to train.
        channel.give_up(f"{type(error).__name__}: {error}")
