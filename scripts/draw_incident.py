"""Draws `gradaudit show latest` into the given SVG file, as a terminal would show it."""

import io
import re
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI

from gradaudit.options import Options
from gradaudit_cli.render.explanation import explain
from gradaudit_cli.run_names import LATEST
from gradaudit_cli.source import Source

WIDTH = 100

incident = Source(dir=Options.from_env().dir).incident(LATEST)
console = Console(file=io.StringIO(), record=True, width=WIDTH, force_terminal=True)
title, replay = (f"gradaudit {command} {incident['id']}" for command in ("show", "replay"))
console.print(explain(incident, WIDTH, [replay], more=f"{title} --all"))
picture = console.export_svg(title=title, theme=MONOKAI, unique_id="incident")
# A picture in a README may load no fonts, so the viewer's own monospace one serves.
picture = re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL)
Path(sys.argv[1]).write_text(picture.replace("<svg ", '<svg xml:space="preserve" ', 1))
