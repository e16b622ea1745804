"""The benchmarks start their servers as the tests do."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from auditor.certificates import self_signed
from auditor.postgres import Postgres, find_binaries
from cli.harness import ROOT, auditor, gradaudit
from ui.browser import chromium, log_in, pages

__all__ = [
    "ROOT",
    "Postgres",
    "auditor",
    "chromium",
    "find_binaries",
    "gradaudit",
    "log_in",
    "pages",
    "self_signed",
]
