"""A capsule replays with no process group, and runs the code as it is after an edit."""

import dataclasses
import importlib.util
import io
import os
import re
import shutil
import sys
import threading
import zipfile
from pathlib import Path

import pytest
import torch

from agent.findings import batch, train
from cli.harness import in_process
from gradaudit.capsule import writing
from gradaudit.capsule.folder import CapsuleFolder, Label
from gradaudit.capsule.replay import replay_capsule
from gradaudit.deadline import Deadline

SCRIPT = """
import dataclasses

import torch
from torch import nn

SHIFT = 0.0


@dataclasses.dataclass
class Settings:
    gain: float = 2.0


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.settings = Settings()
        self.recurrent = nn.LSTM(4, width)
        self.norm = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 4))
        self.act = torch.nn.functional.gelu

    def forward(self, x):
        h = self.act(self.norm(self.recurrent(x)[0])) * self.settings.gain
        return h * x / (x.sum(1, keepdim=True) + 1.0)


def loss(out, x):
    lengths = out.square().sum(1) + SHIFT
    return lengths.sqrt().mean()
"""
IN_THE_MODEL = SCRIPT.replace("+ 1.0)", "+ 0.0)").replace("SHIFT = 0.0", "SHIFT = 1.0")
WITH_A_DEFAULT = SCRIPT.replace("loss(out, x)", "loss(out, x, shift=0.0)").replace(
    "+ SHIFT", "+ shift"
)
# As a trainer does it: another forward, which returns something else, and a hook.
WITH_CLOSURES = IN_THE_MODEL.replace("(x.sum(1, keepdim=True) + 0.0)", "2").replace(
    "        self.act =",
    """        original, floor = self.forward, 0.0
        self.total = lambda x: x.sum(1, keepdim=True)

        def forward(model, x):
            return original(x) / (model.total(x) + floor)

        self.forward = forward.__get__(self)
        self.norm.register_forward_hook(lambda _, __, out: out * (1 + floor))
        self.act =""",
)
WITH_ARGUMENTS = IN_THE_MODEL.replace("+ 0.0)", "+ args.floor)").replace(
    "SHIFT = 1.0",
    "import argparse\nSHIFT = 1.0\n"
    "args = argparse.Namespace(floor=0.0, hub_token='open' + 'sesame')",
)
PARAMETRIZED = IN_THE_MODEL.replace(
    "nn.Linear(width, 4)", "nn.utils.parametrizations.weight_norm(nn.Linear(width, 4))"
)
WITH_A_REFERENCE_PASS = """
import torch.utils.checkpoint


class Net(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(4, width)
        self.adapted = True
        MODELS.append(self)

    def inner(self, x):
        return super().forward(x).tanh().sin() if self.adapted else 2 * x

    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.inner, x, use_reentrant=False)


def loss(out, x):
    MODELS[0].adapted = False
    with torch.no_grad():
        reference = MODELS[0](x)
    MODELS[0].adapted = True
    return (out * reference / x).mean()


MODELS = []
"""
FROZEN = IN_THE_MODEL.replace("nn.LSTM(4, width)", "nn.LSTM(4, width).requires_grad_(False)")


@pytest.fixture
def capsule_of(solo, tmp_path, monkeypatch):
    script = tmp_path / "train.py"

    def run(source, width=4, steps=4, batches=batch, audit=solo.wrap, **options):
        script.write_text(source)
        spec = importlib.util.spec_from_file_location("__main__", script)
        monkeypatch.setitem(
            sys.modules, "__main__", module := importlib.util.module_from_spec(spec)
        )
        monkeypatch.setattr(sys, "path", list(sys.path))
        spec.loader.exec_module(module)
        train(audit(module.Net(width), **options), module.loss, steps, batches)
        # Importing this as it stands would train again, which a replay must not do.
        script.write_text(source + "\nraise SystemExit(torch.distributed.get_rank())\n")
        return Path(solo.findings()[0].evidence.capsule), script

    return run


def edit(script, old, new):
    assert old in script.read_text()
    script.write_text(script.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("source", "said", "old", "new"),
    [
        (IN_THE_MODEL, "0 by 0", "+ 0.0)", "+ 1e-6)"),
        (SCRIPT, "infinite slope", "lengths.sqrt()", "(lengths + 1e-6).sqrt()"),
        (SCRIPT, "infinite slope", "SHIFT = 0.0", "SHIFT = 1e-6"),
        (WITH_A_DEFAULT, "infinite slope", "shift=0.0", "shift=1e-6"),
        (WITH_CLOSURES, "0 by 0", "+ floor)", "+ floor + 1e-6)"),
        (WITH_CLOSURES, "0 by 0", "lambda x: x.sum", "lambda x: 1 + x.sum"),
        (PARAMETRIZED, "0 by 0", "+ 0.0)", "+ 1e-6)"),
        (WITH_ARGUMENTS, "0 by 0", "+ args.floor)", "+ args.floor + 1)"),
    ],
    ids=["model", "loss", "constant", "default", "closure", "lambda", "made class", "arguments"],
)
def test_it_is_reproduced_and_then_gone(capsule_of, source, said, old, new):
    capsule, script = capsule_of(source)
    status, message = replay_capsule(capsule, debug=False)
    assert (status, said in message, "Only the op" in message) == (0, True, False), message
    edit(script, old, new)
    assert replay_capsule(capsule, debug=False).status == 3


ODD = """import collections, numpy, threading, time
class Native(numpy.random.PCG64):
    pass
""" + IN_THE_MODEL.replace(
    "        self.act =",
    """        self.unused = numpy.dtype("float32"), Native(), threading.Lock()
        self.seen, self.recent = collections.defaultdict(list), collections.deque([1], 2)
        self.act =""",
).replace(
    "        h =",
    "        self.seen[time.time()].append(self.recent.maxlen + self.recent[0])\n        h =",
)


def test_an_object_that_a_capsule_cannot_hold_matters_only_if_the_step_uses_it(capsule_of):
    capsule, script = capsule_of(ODD)
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "Only the op" in message) == (0, False), message
    edit(script, "+ 0.0)", "+ self.unused[0].itemsize)")
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "cannot hold" in message) == (4, True), message


def test_without_the_weights_only_the_op_is_replayed(capsule_of):
    capsule, _ = capsule_of(IN_THE_MODEL, width=300, capsule_mb=1)
    assert capsule.stat().st_size < 1 << 20
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "Only the op" in message, "size limit" in message) == (0, True, True)


def test_without_the_script_only_the_op_is_replayed(capsule_of):
    capsule, script = capsule_of(IN_THE_MODEL)
    script.unlink()
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "Only the op" in message) == (0, True)


@pytest.mark.parametrize(
    ("source", "local"), [(IN_THE_MODEL, "h"), (SCRIPT, "other")], ids=["forward", "backward"]
)
def test_the_debugger_stops_at_the_op(capsule_of, monkeypatch, source, local):
    capsule, _ = capsule_of(source)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"p len({local}), sorted(operands)\nc\n"))
    monkeypatch.setattr(sys, "__stdout__", shown := io.StringIO())
    assert replay_capsule(capsule, debug=True).status == 0
    assert "train.py(" in shown.getvalue()
    assert "(6, ['input', 'other'])" in shown.getvalue()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_file_that_is_no_capsule_is_refused_without_running_it(tmp_path):
    torch.save({"format": 1, "step": Payload(tmp_path / "ran")}, tmp_path / "pickled")
    torch.save({"format": 2}, tmp_path / "newer")
    (tmp_path / "cut").write_bytes((tmp_path / "newer").read_bytes()[:100])
    for name, reason in [
        ("pickled", "not a capsule"),
        ("newer", "upgrade"),
        ("cut", "damaged"),
        ("absent", "cannot read"),
    ]:
        status, message = replay_capsule(tmp_path / name, debug=False)
        assert (status, reason in message) == (4, True), message
    assert not (tmp_path / "ran").exists()


def test_an_edit_is_not_judged_by_the_op_alone(capsule_of):
    capsule, script = capsule_of(IN_THE_MODEL, width=300, capsule_mb=1)
    edit(script, "+ 0.0)", "+ 1e-6)")
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "cannot judge the edit of Net.forward" in message) == (4, True), message


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (IN_THE_MODEL, "gain: float = 2.0", "gain: float = 0.0"),
        (IN_THE_MODEL.replace("width=4", "width=4, floor=SHIFT"), "SHIFT = 1.0", "SHIFT = 2.0"),
        (WITH_ARGUMENTS, "floor=0.0", "floor=1.0"),
    ],
    ids=["field", "constant of __init__", "arguments"],
)
def test_an_edit_that_a_saved_value_hides_is_not_judged(capsule_of, source, old, new):
    capsule, script = capsule_of(source)
    edit(script, old, new)
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "cannot judge the edit" in message) == (4, True), message
    assert b"opensesame" not in capsule.read_bytes()


def test_a_model_that_keeps_its_arguments_keeps_no_secret(capsule_of, monkeypatch):
    secrets = ("open4sesame", "hunter")
    typed = ["train.py", "--openai-key", secrets[0], f"--db-pass={secrets[1]}", "--lr", "0.125"]
    monkeypatch.setattr(sys, "argv", typed)
    parsing = """import argparse, sys
parser = argparse.ArgumentParser()
for flag in ("--openai-key", "--db-pass", "--lr"):
    parser.add_argument(flag)
args = parser.parse_args()
"""
    keeping = "self.kept = args, vars(args), sys.argv, ' '.join(sys.argv), {args.openai_key}"
    source = parsing + IN_THE_MODEL.replace("self.act =", f"{keeping}\n        self.act =")
    capsule, _ = capsule_of(source)
    stored = capsule.read_bytes()
    assert (b"0.125" in stored, [each for each in secrets if each.encode() in stored]) == (True, [])
    assert replay_capsule(capsule, debug=False).status == 0


def test_an_edit_of_the_jobs_settings_is_not_judged(capsule_of, tmp_path, monkeypatch):
    (settings := tmp_path / "job.yaml").write_text("floor: 0")
    monkeypatch.setattr(sys, "argv", ["train.py", f"--config={settings}"])
    capsule, _ = capsule_of(IN_THE_MODEL)
    settings.write_text("floor: 1")
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "the settings (job.yaml)" in message) == (4, True), message


def test_a_fault_that_never_recurred_is_not_gone(capsule_of):
    glitch = SCRIPT.replace("h * x", "h * next(GLITCHES, 1.0) * x").replace(
        "SHIFT = 0.0", "SHIFT = 1.0"
    )
    capsule, script = capsule_of(glitch + "GLITCHES = iter([1.0, torch.inf])\n")
    edit(script, "next(GLITCHES, 1.0)", "2")
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "cannot judge" in message, "job's own replay" in message) == (4, True, True)


def test_unchanged_code_that_is_finite_elsewhere_is_not_gone(capsule_of, monkeypatch):
    source = IN_THE_MODEL.replace("+ 0.0)", "+ len(os.environ.get('FLOOR', '')))")
    capsule, _ = capsule_of("import os" + source)
    monkeypatch.setenv("FLOOR", "1")
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "none of the code that ran has changed" in message) == (4, True), message


def test_a_fix_is_not_judged_on_a_device_where_the_op_does_not_fail(capsule_of):
    capsule, script = capsule_of(IN_THE_MODEL)
    edit(script, "+ 0.0)", "+ 1e-6)")
    contents = torch.load(capsule) | {"device": "mps"}
    torch.save(contents, capsule)
    assert replay_capsule(capsule, debug=False).status == 3
    for operand in contents["operation"]["tensors"]:
        operand.fill_(1)
    torch.save(contents, capsule)
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "the job ran on mps" in message) == (4, True), message


def test_a_flipped_bit_gives_no_verdict(capsule_of):
    capsule, _ = capsule_of(IN_THE_MODEL)
    with zipfile.ZipFile(capsule) as archive:
        weights = archive.read(next(name for name in archive.namelist() if name.endswith("data/3")))
    flipped = bytes([weights[0] ^ 1]) + weights[1:]
    capsule.write_bytes(capsule.read_bytes().replace(weights, flipped, 1))
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "damaged" in message) == (4, True), message


def twice(step):
    return batch(step, zero_at=1 if step < 2 else 3)


def borrow_frozen_weights(borrower, lender):
    """Rewrite both as the release of format 2 saved them."""
    for path in (lender, borrower):
        contents = torch.load(path)
        step, contents["frozen_digest"] = contents["step"], "the same"
        frozen = re.findall(r"\['parameter', (\d+), False\]", repr(step["objects"]))
        step["frozen"] = sorted(set(map(int, frozen)))
        assert frozen
        if path == borrower:
            contents.update(format=2, borrows_from=lender.stem)
            for number in step["frozen"]:
                step["tensors"][number] = None
        torch.save(contents, path)
    folder = CapsuleFolder.holding(borrower)
    label = dataclasses.replace(folder.label(borrower.stem), borrows_from=lender.stem)
    folder.write_label(borrower.stem, label)


def test_a_capsule_of_format_2_borrows_its_frozen_weights(capsule_of, tmp_path):
    first, script = capsule_of(FROZEN, batches=twice, on_nonfinite="skip")
    (second,) = set(first.parent.glob("*.capsule")) - {first}
    borrow_frozen_weights(second, first)
    assert "Ran train.py" in replay_capsule(second, debug=False).message
    CapsuleFolder(tmp_path).keep(second.stem, True)
    assert in_process(tmp_path, "clean", "--dir", ".", "--all").returncode == 0
    edit(script, "+ 0.0)", "+ 1e-6)")
    assert replay_capsule(second, debug=False).status == 3
    first.unlink()
    status, message = replay_capsule(second, debug=False)
    assert (status, first.name in message) == (4, True), message


def test_a_write_that_outlasts_the_deadline_goes_on_in_the_background(tmp_path):
    disk_answers, file = threading.Event(), tmp_path / "late"
    assert writing.write_by(Deadline(0), lambda: disk_answers.wait() and file.touch()) is None
    assert not file.exists()
    disk_answers.set()
    writing.finish_writes(60)
    assert file.exists()


def test_a_full_folder_makes_room_and_says_why(capsule_of, tmp_path):
    folder = CapsuleFolder(tmp_path)
    folder.make()
    for age, (name, fault) in enumerate((("only", "log"), ("first", "div"), ("again", "div"))):
        folder.write_label(name, Label(run_id="earlier", fault=fault))
        folder.path(name).write_bytes(bytes(400_000))
        os.utime(folder.path(name), (age, age))
    capsule, _ = capsule_of(SCRIPT, capsules_total_mb=1)
    assert [each.name for each in folder.stored()] == ["only", "first", capsule.stem]
    assert "within 1 MB" in folder.label("again").removed_because


def test_recurrences_leave_room_for_a_new_faults_capsule(capsule_of):
    def batches(step):
        return batch(step, zero_at=step if step % 2 else None) * (torch.nan if step == 12 else 1)

    capsule, _ = capsule_of(IN_THE_MODEL, steps=13, batches=batches, on_nonfinite="skip")
    stored = CapsuleFolder.holding(capsule).stored()
    assert sorted(each.label.step for each in stored) == [1, 3, 5, 7, 12]


def test_a_loss_that_reads_the_global_model_gets_the_jobs_weights(capsule_of):
    source = SCRIPT.replace(
        "        self.act =", "        globals()['net'] = self\n        self.act ="
    )
    source = source.replace("+ SHIFT", "* (net.norm[0].num_batches_tracked < 2)")
    guard = "\nnet = Net()\nif __name__ == '__main__':\n    pass\n"
    capsule, script = capsule_of(source + guard, batches=lambda step: batch(step, zero_at=None))
    edit(script, "lengths.sqrt().mean()", "lengths.sqrt().sum()")
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "Only the op" in message) == (0, False), message


def test_a_checkpoint_recomputes_with_the_flags_of_its_forward(capsule_of, solo):
    """As in DPO, where a reference pass without the adapters comes between the two."""
    capsule, _ = capsule_of(WITH_A_REFERENCE_PASS, audit=solo.attach)
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "0 by 0" in message, "Only the op" in message) == (0, True, False), message


WRITES = """
import logging, os, pathlib, shutil, sqlite3
shutil.rmtree("runs", ignore_errors=True)
os.makedirs("runs")
pathlib.Path("runs/new.txt").write_text("new")
os.replace("runs/new.txt", "notes.txt")
logging.FileHandler("train.log", "w").close()
torch.save({}, "best.pt")
with sqlite3.connect("results.db") as results:
    results.execute("CREATE TABLE IF NOT EXISTS losses (loss)")
    results.execute("INSERT INTO losses VALUES (1)")
os.remove("stale.txt") if os.path.exists("stale.txt") else None
pathlib.Path("started.txt").touch()
assert pathlib.Path("notes.txt").read_text() == "new"
"""
LOGGING = """
import helpers
LOG = open("losses.csv", "w")
UNUSED = os.system("echo lost > best.pt")
if __name__ == "__main__":
    pass
"""


def contents(folder):
    found = (each for each in folder.rglob("*") if "capsule" not in str(each))
    return {each: each.is_file() and each.read_bytes() for each in found}


@pytest.mark.parametrize("logs", [False, True], ids=["in the loop", "in forward"])
def test_a_replay_changes_none_of_the_users_files(capsule_of, tmp_path, monkeypatch, logs):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("helpers.py").write_text("import torch" + WRITES)
    logged = IN_THE_MODEL.replace("        h =", "        LOG.write('1\\n')\n        h =")
    capsule, _ = capsule_of("import os" + (logged if logs else IN_THE_MODEL) + LOGGING)
    sys.modules["__main__"].LOG.close()
    del sys.modules["helpers"]
    Path("started.txt").unlink()
    for name in ("losses.csv", "notes.txt", "train.log", "best.pt", "stale.txt", "runs/old.txt"):
        Path(name).write_text("the user's")
    before = contents(tmp_path)
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "Only the op" in message) == (0, False), message
    assert contents(tmp_path) == before


@pytest.mark.parametrize("line", ["io.FileIO('notes.txt', 'w')", "os.system('rm notes.txt')"])
def test_a_write_that_cannot_be_diverted_is_refused(capsule_of, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    capsule, script = capsule_of("import io, os" + IN_THE_MODEL)
    Path("notes.txt").write_text("the user's")
    edit(script, "SHIFT = 1.0", "import helpers")
    Path("helpers.py").write_text(f"import io, os\n{line}")
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "your files" in message) == (4, True), message
    assert Path("notes.txt").read_text() == "the user's"


def test_someone_elses_capsule_runs_only_code_that_the_user_names(capsule_of, tmp_path, capsys):
    capsule, _ = capsule_of(IN_THE_MODEL.replace("class Net", "@print\nclass A: ...\nclass Net"))
    theirs = tmp_path / "theirs"
    for part in ("capsules", "capsule-labels"):
        shutil.copytree(tmp_path / part, theirs / part)
    copy = theirs / "capsules" / capsule.name

    def runs_the_script(*arguments, **options):
        capsys.readouterr()
        message = replay_capsule(*arguments, debug=False, **options).message
        ran = ".A'>" in capsys.readouterr().out
        assert ran != ("--code" in message), message
        return ran

    assert (runs_the_script(capsule), runs_the_script(copy)) == (True, False)
    assert runs_the_script(copy, code=tmp_path)
    # The script that the user names is harmless, and the capsule's classes point past it.
    (theirs / "harmless.py").touch()
    torch.save(torch.load(copy) | {"script": str(theirs / "harmless.py"), "code": None}, copy)
    assert not runs_the_script(copy, code=theirs)
