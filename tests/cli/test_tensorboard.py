"""`--tensorboard` in the folder where the script writes its own events."""

import dataclasses

from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from torch.utils.tensorboard import SummaryWriter

from auditor.reports import progress
from gradaudit_auditor.ingest.norm_curve import NormCurve
from gradaudit_cli.tensorboard_events import EventFile


def history(steps: int) -> dict:
    curve = NormCurve()
    curve.add(progress(range(steps)))
    norms = dataclasses.asdict(curve)
    return {"attempt": "first", "model": "net", "norms": norms, "layers": None}


def test_a_running_tensorboard_follows_both_the_scripts_curves_and_ours(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1_700_000_000.0)
    ours = EventFile(tmp_path)
    monkeypatch.undo()
    ours.add([history(1)], [], final=True)
    board = EventMultiplexer(tensor_size_guidance={"scalars": 0})
    with SummaryWriter(str(tmp_path)) as script:
        for step in range(3):
            script.add_scalar("loss", 1.0, step)
            script.flush()
            board.AddRunsFromDirectory(str(tmp_path)).Reload()
            ours.add([history(step + 2)], [], final=True)
    board.Reload()
    assert len(board.Tensors(".", "loss")) == 3
    assert len(board.Tensors("gradaudit", "model/gradient_norm")) == 4
