"""`gradaudit replay ID -- COMMAND`: an edit anywhere counts, and nothing is `gone` by mistake."""

from agent.confirm.script import (
    CALL,
    RIGHT,
    SCRIPT,
    WRONG,
    changed,
)


def test_an_edit_anywhere_counts(project):
    project.run(SCRIPT)
    assert project.replay() == 0
    assert project.said.startswith("reproduced: division of 0 by 0\ndiv at train.py:")
    project.capsule.parents[1].joinpath(f"capsule-labels/{project.capsule.stem}.shown").unlink()
    fixes = {
        "forward": RIGHT,
        "a default": ("eps=0.0", "eps=1e-6"),
        "a buffer": ("torch.zeros(())", "torch.ones(())"),
        "the loop": (CALL, "        x = x + 0.1\n" + CALL),
        "a loop that drops the row": (CALL, "        x, y = x[:5], y[:5]\n" + CALL),
        "the data set": ("self.rows[index],", "self.rows[index].clamp_min(0.01),"),
        "the data": ("self.rows[21] = 0", "self.rows[21] = 1"),
        "the collation": (
            "    return torch.stack",
            "    samples = [s for s in samples if s[0].any()]\n    return torch.stack",
        ),
    }
    assert {name: project.replay(fix) for name, fix in fixes.items()} == dict.fromkeys(fixes, 3)
    assert (project.replay(arguments=["1e-6"]), "eps = 1e-06" in project.said) == (3, True)
    wrong = (WRONG, (CALL, "        x = x * 2\n" + CALL), ("rows[index],", "rows[index] * 2,"))
    assert [project.replay(each) for each in wrong] == [0, 0, 0]


def test_it_changes_no_file_and_writes_no_checkpoint(project):
    logs = 'open("losses.csv", "w").write("new")\nos.makedirs("runs/today", exist_ok=True)\n'
    project.run(changed(SCRIPT, ("def main", logs + "def main")))
    (project.folder / "losses.csv").write_text("the user's")
    (project.folder / "runs/today").rmdir()
    checkpoint = (project.folder / "last.pt").read_bytes()
    assert project.replay(RIGHT, ("torch.save(model.state_dict(), ", "sys.exit(")) == 3
    assert (project.folder / "losses.csv").read_text() == "the user's"
    assert (project.folder / "last.pt").read_bytes() == checkpoint
    assert list((project.folder / "runs").iterdir()) == []


def test_what_does_not_arrive_is_not_gone(project):
    project.run(SCRIPT)
    assert (
        project.replay(("manual_seed(0)", "manual_seed(1)"), ("rows[21] = 0", "rows[3] = 1")) == 4
    )
    assert "no loader gives the job's rows" in project.said
    assert (
        project.replay(
            RIGHT,
            ("(4, 8), nn.BatchNorm1d(8), nn.Linear(8", "(4, 6), nn.BatchNorm1d(6), nn.Linear(6"),
        )
        == 4
    )
    assert "another shape of layers." in project.said
    assert project.replay(("self.layers", "self.stack"), RIGHT) == 4
    assert (
        project.replay(RIGHT, ("loss.backward()", "model.layers[0].weight.sum().backward()")) == 4
    )
    assert project.replay(RIGHT, (CALL, "        break\n" + CALL)) == 4
    assert project.replay(("+ self.floor", "+ self.flor")) == 4
    assert "has no attribute 'flor' (train.py:" in project.said
