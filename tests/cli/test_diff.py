"""`gradaudit diff`, on real jobs and on made-up histories."""

import sys
from pathlib import Path

import numpy as np
import pytest

from auditor.reports import Job, origin, progress
from cli.harness import gradaudit, in_process, query
from gradaudit_auditor.offline import import_batches
from gradaudit_cli.step_numbers import StepNumbers
from gradaudit_protos.v1.ingest_pb2 import LayerHistory, RunEnd

JOB = Path(__file__).with_name("compared_job.py")
GRADIENT, UPDATE = 0, 2


def train(folder, name, *arguments):
    result = gradaudit(folder, "exec", "--name", name, "--", sys.executable, JOB, *arguments)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A folder with the run `good` and its checkpoint."""
    train(folder := tmp_path_factory.mktemp("diff"), "good")
    return folder


def test_it_names_the_step_of_a_resume_that_lost_its_optimizers_state(real):
    train(real, "lost", "--resume", "weights")
    for runs in (("good", "lost"), ("lost", "good")):
        found = query(real, "diff", *runs)
        assert (found["step"], found["measure"]) == (100, "update_ratio")
        assert found["module"] in ("stem", "body", "head")
    assert found["started"] == {"arguments": ["--resume weights", ""]}
    assert "the weights that good had at step 100" in in_process(real, "diff", *runs).stdout


@pytest.mark.slow
def test_it_names_the_layer_whose_rate_changed_and_nothing_in_healthy_runs(real):
    train(real, "rate", "--faster-from", 60)
    found = query(real, "diff", "good", "rate")
    assert (found["step"], found["module"], found["layers_apart"]) == (61, "body", 1)
    for name, arguments in (
        ("again", []),
        ("resumed", ["--resume", "all"]),
        ("seed", ["--seed", 1]),
    ):
        train(real, name, *arguments)
        found = query(real, "diff", "good", name)
        assert (found["step"], found["identical"]) == (None, name != "seed")


class Store:
    """Runs of five layers, sampled every 8 steps. A seed gives every step its own noise."""

    def __init__(self, folder):
        self.folder = folder

    def add(self, name, *faults, seed=0, steps=400, first=0, change=None, prefix="layers", **rank):
        values = np.random.default_rng(seed).lognormal(0, 0.1, (3000, 6, 3))
        if change:
            step, layer, measure, ratio = change
            values[step:, layer, measure] *= ratio
        values = values[first : first + steps]
        layers = LayerHistory(
            modules=[f"{prefix}.{number}" for number in range(5)],
            steps=range(0, steps, 8),
            numbers=values[::8].astype("<f4").tobytes(),
        )
        norms = np.linalg.norm(values[:, :5, GRADIENT], axis=1)
        report = progress(
            range(steps), layers=layers, reduced_norms=norms, global_step=first + steps
        )
        job = Job(1, rank.pop("id", name), run_name=name, **rank)
        batch = job.batch(0, report, *faults, goodbye=True)
        import_batches(self.folder / "a.db", [batch], RunEnd(run_id=job.run_id))

    def diff(self, *runs):
        return query(self.folder, "diff", *runs, "--db", "a.db")

    def says(self, *runs):
        result = in_process(self.folder, "diff", *runs, "--db", "a.db")
        return result.stdout + result.stderr


@pytest.fixture
def store(tmp_path):
    (store := Store(tmp_path)).add("good", steps=2500)
    return store


def test_runs_of_one_seed_are_identical_whatever_their_lengths_and_restarts(store):
    store.add("short", steps=130)
    store.add("short", first=100, attempt_id="second", attempt_started=2.0)
    assert "good and short are identical in steps 0 to 499" in store.says("good", "latest")


@pytest.mark.parametrize(("seed", "ratio", "step"), [(0, 1.05, 104), (1, 3, 104), (1, 1.05, None)])
def test_a_changed_rate_is_named_if_it_is_more_than_the_noise(store, seed, ratio, step):
    store.add("ill", seed=seed, change=(100, 3, UPDATE, ratio), job={"script": "other.py"})
    found = store.diff("good", "ill")
    assert (found["step"], found["module"]) == (step, step and "layers.3")
    assert found["started"] == {"script": ["train.py", "other.py"]}
    assert "the arguments and the commit of good and ill are not known" in found["notes"][0]


def test_a_run_that_a_nan_ended_parts_there(store):
    fault = origin(50, evidence={"weights_poisoned": True}, cause={"module": "layers.2"})
    store.add("good", fault, steps=50, id="again")
    said = store.says("good", "good")
    assert "part at step 50, most of all in layers.2" in said
    assert "reached the weights of good#again" in said


def test_it_says_why_two_runs_cannot_be_compared(store):
    store.add("later", seed=1, first=2600)
    store.add("other", prefix="blocks")
    import_batches(store.folder / "a.db", [Job(1, "bare", run_name="bare").batch(0, origin(3))])
    for name, reason in (
        ("later", "good has steps 0 to 2,499, later has steps 2,600 to 2,999"),
        ("other", "no layer of the same name"),
        ("bare", "no history of the layers of bare"),
    ):
        found = store.diff("good", name)
        assert (found["comparable"], reason in found["reason"]) == (False, True), found
        assert "cannot be compared" in store.says("good", name)
    assert "the same run" in store.says("good", "good")
    assert "the nearest: good" in store.says("god", "other")


@pytest.mark.parametrize(
    ("anchors", "numbers"),
    [
        ([], [0, 100]),
        # The second report was sent between a backward and its update.
        ([[10, 5010], [50, 5049], [90, 5090]], [5000, 5100]),
        ([[400, 100]], [0, 25]),
        ([[9, 1002], [203, 1050], [400, 1100]], [1000, 1025]),
        # The optimizer lost its count at step 150.
        ([[0, 0], [100, 100], [200, 50], [300, 150]], [0, 100]),
    ],
    ids=["unknown", "resumed", "accumulated", "both", "lost"],
)
def test_the_scripts_numbers_for_steps_0_and_100(anchors, numbers):
    assert list(map(StepNumbers(anchors), (0, 100))) == numbers
