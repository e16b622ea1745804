"""Under a library's trainer, `show` gives the model's line and folds the wrappers."""

from cli.harness import in_process
from cli.stand_in import batch, identity, site
from gradaudit import sites
from gradaudit_auditor.offline import import_batches
from gradaudit_protos.v1 import ingest_pb2 as wire

FRAMES = (
    ("peft/tuners/lora/layer.py", "forward"),
    ("transformers/models/opt/modeling_opt.py", "forward"),
    ("transformers/utils/generic.py", "wrapper"),
    ("peft/peft_model.py", "forward"),
    ("trl/trainer/sft_trainer.py", "compute_loss"),
)
STACK = """\
  stack       peft/tuners/lora/layer.py:7 in forward
              transformers/models/opt/modeling_opt.py:7 in forward
              (2 frames of transformers, peft)
              trl/trainer/sft_trainer.py:7 in compute_loss
              train.py:15 in loss_of
"""


def test_show_leads_with_the_models_own_line(tmp_path):
    common = {"line": 7, "source": ["work()"], "source_start": 7, "library": True}
    stack = [
        wire.Site(file=f"/opt/venv/site-packages/{file}", function=function, **common)
        for file, function in FRAMES
    ]
    evidence, cause = wire.Evidence(stack=[*stack, site()]), wire.Cause(op="addmm", site=site())
    found = batch(identity(world_size=1), cause=cause, evidence=evidence)
    assert import_batches(tmp_path / "a.db", [found], wire.RunEnd(run_id=found.rank.run_id)) == 0
    shown = in_process(tmp_path, "show", "latest", "--db", "a.db").stdout
    places = [line.split()[1] for line in shown.splitlines() if "-->" in line]
    assert places == ["transformers/models/opt/modeling_opt.py:7", "train.py:15"]
    assert STACK in shown


def test_a_package_is_a_library_in_whatever_folder_it_is_installed(tmp_path, monkeypatch):
    for name in ("nets/__init__.py", "nets/opt.py", "mine.py", "nets-1.dist-info/RECORD"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("nets/opt.py,,\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    installed, own = str(tmp_path / "nets/opt.py"), str(tmp_path / "mine.py")
    assert (sites.owner_of(installed), sites.owner_of(own)) == ("library", "user")
    assert sites.from_its_package(installed) == "nets/opt.py"
