"""docs/reference.md says what the code does."""

import re
import shutil
import subprocess
import sys

import gradaudit
from cli.harness import ROOT
from gradaudit_cli.main import gradaudit as group

PAGE = ROOT / "docs/reference.md"


def test_the_generated_tables_are_current(tmp_path):
    copy = shutil.copy(PAGE, tmp_path / "reference.md")
    subprocess.run([sys.executable, ROOT / "scripts/write_reference.py", copy], check=True)
    assert copy.read_text() == PAGE.read_text(), "run `make reference`"


def test_every_command_variable_and_public_name_is_there():
    page = PAGE.read_text()
    assert set(re.findall(r"<!-- gradaudit (\w+) -->", page)) == set(group.commands)
    assert set(re.findall(r"^\| `gradaudit\.(\w+)", page, re.M)) == set(gradaudit.__all__)
    roots = ("agent", "auditor", "cli", "protos")
    source = "".join(path.read_text() for root in roots for path in (ROOT / root).rglob("*.py"))
    used = set(re.findall(r'"(GRADAUDIT_[A-Z_]*[A-Z])"', source))
    assert used
    assert used <= set(re.findall(r"GRADAUDIT_\w+", page))
