import shutil
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path) -> Path:
    """A copy of one release's folder."""
    return shutil.copytree(request.param, tmp_path / "release")
