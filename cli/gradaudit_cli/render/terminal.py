"""Standard output, with colour only when it is a terminal."""

import io
import sys

from rich.console import Console

SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}

# A pipe has no edge, and a record should stay on one line for grep.
_PIPE_WIDTH = 10_000


def console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    terminal = sys.stdout.isatty()
    return Console(
        force_terminal=terminal,
        width=None if terminal else _PIPE_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
    )
