"""From a fault on real ranks to a confirmed fix, on the example that the first page follows."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from cli.harness import ROOT, TWO_RANKS, gradaudit, in_process, query
from gradaudit.startup import patches

SECRET = "correct-horse-battery"
DIVISION = "(mask.sum(1) + self.eps)"
RIGHT_FIX = ("model.py", DIVISION, "mask.sum(1).clamp_min(1)")
NEW_DEFAULT = ("model.py", "eps=0.0", "eps=1e-6")
STEP = "        loss = F."


def git(folder: Path, *arguments: object) -> str:
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@localhost", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def edit(folder: Path, file: str, old: str, new: str) -> None:
    text = (folder / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new))


def replay(folder: Path, *arguments: object) -> tuple[int, str]:
    try:
        result = in_process(folder, "replay", *arguments)
    finally:
        patches.uninstall()
    return result.returncode, result.stdout + result.stderr


@pytest.fixture(scope="module")
def first(tmp_path_factory) -> Path:
    """A clone whose job was stopped by the fault, resumed, and met the fault again."""
    folder = tmp_path_factory.mktemp("story") / "first"
    shutil.copytree(ROOT / "examples/pooling", folder)
    (folder / ".gitignore").write_text("*.pt\n*.zip\n__pycache__/\n")
    for command in (["init"], ["add", "."], ["commit", "-m", "Train"]):
        git(folder, *command)
    for action, status in (("stop", 86), ("skip", 0)):
        flags = ("--name", "pooling", "--run-id", "one", "--on-nonfinite", action, *TWO_RANKS)
        result = gradaudit(folder, "run", *flags, "train.py", "--steps", 26, "--hub-token", SECRET)
        assert result.returncode == status, result.stderr
    assert in_process(folder, "export", "latest", "--tensors", "-o", "fault.zip").returncode == 0
    return folder


@pytest.fixture
def second(first, tmp_path) -> Path:
    git(tmp_path, "clone", first, "second")
    shutil.copy(first / "fault.zip", tmp_path / "second")
    return tmp_path / "second"


def test_all_that_the_job_stored_is_its_owners_alone(first):
    assert in_process(first, "export", "latest", "-o", "new/deep/fault.zip").returncode == 0
    made = [first / ".gradaudit", *first.glob(".gradaudit/**/*"), *first.glob("new/**/*")]
    assert {"store", "capsules", "job-records", "deep"} <= {path.name for path in made}
    open_to_others = [path.name for path in made if path.stat().st_mode & 0o077]
    assert open_to_others in ([], [".gitignore"])


def test_the_whole_story(first, second, tmp_path):
    again, original = query(first, "incidents")
    assert [(each["global_step"], each["step"]) for each in (original, again)] == [
        (23, 23),
        (23, 3),
    ]
    assert (again["origin_ranks"], again["cause"]["module"]) == ([1], "pool")
    assert git(first, "status", "--porcelain") == ""
    assert replay(first, original["id"])[0] == 0

    shown = in_process(second, "show", "fault.zip").stdout
    assert "division of 0 by 0" in shown
    assert "gradaudit replay fault.zip" in shown
    job = query(second, "show", "fault.zip")["job"]
    assert job["arguments"] == "--steps 26 --hub-token '***'"
    assert job["commit"] == git(first, "rev-parse", "HEAD").strip()
    stored = [path for path in (first / ".gradaudit").rglob("*") if path.is_file()]
    assert [
        path for path in (*stored, first / "fault.zip") if SECRET.encode() in path.read_bytes()
    ] == []

    assert replay(second, "fault.zip")[0] == 0
    edit(second, "model.py", DIVISION, "mask.sum(1).clamp_min(0)")
    assert replay(second, "fault.zip")[0] == 0
    edit(second, "model.py", "clamp_min(0)", "clamp_mn(1)")
    assert replay(second, "fault.zip")[0] == 4
    edit(second, "model.py", "clamp_mn(1)", "clamp_min(1)")
    gone = f"gone: step 23 is finite now\nRan model.py in {second}.\n"
    assert replay(second, "fault.zip") == (3, gone)

    folder = shutil.copytree(first / ".gradaudit", tmp_path / "copy/.gradaudit").parent
    (run,) = query(folder, "clean")
    assert (run["name"], run["incidents"], run["capsules"]) == ("pooling", 2, 2)
    assert "Freed 1 run and 2 capsules" in in_process(folder, "clean", "--run", "pooling").stdout
    assert (query(folder, "clean"), query(folder, "incidents")) == ([], [])


def test_each_clone_is_judged_by_its_own_code(first, second, tmp_path):
    (capsule, _) = (first / ".gradaudit/capsules").glob("*.capsule")
    edit(second, *RIGHT_FIX)
    (second / "docs").mkdir()
    for folder, flags, status, ran in [
        (second, (), 3, second),
        (second / "docs", (), 3, second),
        (first, (), 0, first),
        (first, ("--code", second), 3, second),
        (second, ("--code", first), 0, first),
        (tmp_path, (), 0, first),
    ]:
        found, said = replay(folder, capsule, *flags)
        assert (found, f"Ran model.py in {ran}." in said) == (status, True), said
    status, said = replay(first, capsule, "--code", second / "docs")
    assert (status, "there is no train.py in" in said) == (4, True)


def test_a_module_that_the_clone_lacks_is_not_taken_from_the_first(first, second, monkeypatch):
    monkeypatch.syspath_prepend(first)
    (second / "model.py").unlink()
    status, said = replay(second, "fault.zip")
    assert (status, "another clone's" in said) == (4, True), said


VERDICTS = {
    "no edit": ([], [], 0, "reproduced: division of 0 by 0\ndiv in pool at model.py:12"),
    "comments and prints": (
        [
            ("train.py", STEP, f"        # look\n        print(step)\n{STEP}"),
            ("model.py", "A class", "The class"),
        ],
        [],
        0,
        "reproduced",
    ),
    "a wrong fix": ([("model.py", "+ self.eps", "* (1 + self.eps)")], [], 0, "reproduced"),
    "a wrong fix with a new import and helper": (
        [
            ("model.py", "import nn\n", "import nn\nimport math\ndef tiny(): return math.sin(0)\n"),
            ("model.py", "+ self.eps", "+ tiny()"),
        ],
        [],
        0,
        "reproduced",
    ),
    "a right fix": ([RIGHT_FIX], [], 3, "gone"),
    "a right fix beside another edit": (
        [RIGHT_FIX, ("train.py", "lr=0.01", "lr=0.1")],
        [],
        3,
        "Edited too, and not run: main (train.py:29)",
    ),
    "a typo": ([("model.py", "+ self.eps", "+ epz")], [], 4, "'epz' is not defined (model.py:12)"),
    "a syntax error": ([("model.py", "self.eps)", "self.eps")], [], 4, "SyntaxError"),
    "a syntax error in the script": (
        [RIGHT_FIX, ("train.py", "main():", "main()")],
        [],
        4,
        "train.py:21",
    ),
    "a bad import": ([("model.py", "import nn", "import nn, nm")], [], 4, "ImportError"),
    "a bad import in the script": (
        [RIGHT_FIX, ("train.py", "import os", "import oz")],
        [],
        4,
        "'oz'",
    ),
    "a renamed class": ([("model.py", "MeanPool", "Pool")], [], 4, "no longer has MeanPool"),
    "a new attribute": (
        [
            ("model.py", "= eps\n", "= eps\n        self.floor = 1\n"),
            ("model.py", "+ self.eps", "+ self.floor"),
        ],
        [],
        4,
        "--set MeanPool.floor=VALUE",
    ),
    "a new attribute that is set": (
        [
            ("model.py", "= eps\n", "= eps\n        self.floor = 1\n"),
            ("model.py", "+ self.eps", "+ self.floor"),
        ],
        ["--set", "pool.floor=1"],
        3,
        "gone",
    ),
    "a new default": ([NEW_DEFAULT], [], 4, "--set pool.eps=1e-06"),
    "a new default that is set": ([NEW_DEFAULT], ["--set", "pool.eps=1e-6"], 3, "gone"),
    "a new argument": (
        [("model.py", "MeanPool()", "MeanPool(1e-6)")],
        [],
        4,
        "cannot judge the edit of Classifier.__init__ (model.py:19)",
    ),
    "a loop that drops the sample": (
        [("train.py", STEP, f"        tokens, labels = tokens[:5], labels[:5]\n{STEP}")],
        [],
        4,
        "cannot judge the edit of main (train.py:38)",
    ),
    "another batch": ([("train.py", "[5] = 0", "[5] = 1")], [], 4, "the edit of load_batch"),
    "a cut gradient": (
        [("model.py", ", mask))", ", mask)).detach()")],
        [],
        4,
        "cannot judge",
    ),
    "a value that helps": ([], ["--set", " module.pool.eps = 1E-6"], 3, "gone"),
    "a pattern": ([], ["--set", "p*.eps=1"], 3, "gone"),
    "a value that does not": ([], ["--set", "pool.eps=1e-60"], 0, "reproduced"),
    "a misspelt attribute": ([], ["--set", "pool.esp=1"], 4, "the nearest: pool.eps"),
    "a word for a number": ([], ["--set", "pool.eps=small"], 4, "cannot stand for its float"),
    "no value": ([], ["--set", "pool.eps"], 2, "NAME=VALUE"),
}


@pytest.mark.parametrize(("edits", "flags", "status", "words"), VERDICTS.values(), ids=VERDICTS)
def test_verdict(second, edits, flags, status, words):
    for each in edits:
        edit(second, *each)
    found, said = replay(second, "fault.zip", *flags)
    assert (found, words in said) == (status, True), said


def test_an_export_that_is_damaged_or_has_no_capsule_says_so(first, second):
    data = bytearray((second / "fault.zip").read_bytes())
    (second / "cut.zip").write_bytes(data[: len(data) // 2])
    data[len(data) // 2] ^= 1
    (second / "flipped.zip").write_bytes(data)
    in_process(first, "export", "latest", "-o", second / "fault.txt")
    for name, words in (
        ("cut.zip", "cut short"),
        ("flipped.zip", "checksum"),
        ("fault.txt", "--tensors"),
    ):
        status, said = replay(second, name)
        assert (status, words in said) == (4, True), said
    assert query(second, "show", "fault.txt") == query(second, "show", "fault.zip")
    assert "is not a file of `export`" in in_process(second, "show", "train.py").stderr


def test_a_name_in_a_zip_is_no_path(second, tmp_path):
    with (
        zipfile.ZipFile(second / "fault.zip") as old,
        zipfile.ZipFile(second / "new.zip", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(f"../../../../../../..{tmp_path}/{name}", old.read(name))
    assert replay(second, "new.zip")[0] == 0
    assert json.loads(in_process(second, "show", "new.zip", "--json").stdout)["run"] == "pooling"
    assert [path.name for path in tmp_path.iterdir()] == ["second"]
