import io
import sys

import pytest

from gradaudit.capsule.file_guard import files_guarded


def test_many_replays_in_one_process_add_at_most_one_audit_hook(tmp_path, monkeypatch):
    added, add = [], sys.addaudithook
    monkeypatch.setattr(sys, "addaudithook", lambda hook: added.append(add(hook)))
    (log := tmp_path / "losses.csv").write_text("1")
    for _ in range(3):
        with files_guarded(), pytest.raises(PermissionError):
            io.FileIO(log, "w")
        with io.FileIO(log, "a") as file:
            file.write(b"1")
    assert log.read_text() == "1111"
    assert len(added) <= 1
