"""Trains examples/growing_layer.py, and saves its page's heat map as the given PNG file."""

import sys
import tempfile
from pathlib import Path

from cli.harness import ROOT, gradaudit
from ui.browser import chromium, log_in, look_like, pages

with tempfile.TemporaryDirectory() as name:
    example = ROOT / "examples/growing_layer.py"
    gradaudit(Path(name), "exec", "--", sys.executable, example).check_returncode()
    with pages(Path(name)) as printed, chromium() as browser:
        look_like(browser, width=1120, height=2000, scale=1.5)
        browser.get(f"{log_in(browser, printed)}run")
        browser.find_element("css selector", ".card.layers").screenshot(sys.argv[1])
