"""Each kind of fault, with no wrapper and on meshes."""

import json
from pathlib import Path

import pytest

from agent.conftest import torchrun  # noqa: F401

pytestmark = pytest.mark.timeout(0)  # Each job has a limit of its own.
FAULTS = "spike:22,outlier:36,drift:38,stall:41"
# By the number of ranks and the stack: where rank 1 sits, the ranks that are handed the first
# replica's batch, and whether another rank ought to hold rank 1's weights.
STACKS = {
    2: {
        "by_hand": ({}, [0], True),
        "replicated": ({}, [0], True),
        "python_reducer": ({}, [0], True),
        "lightning_manual": ({}, [0], True),
        "tensor_parallel": ({"part": 1}, [0, 1], True),
        "sequence_parallel": ({"part": 1}, [0], False),
        "interleaved": ({"stages": [1, 3]}, [0], False),
    },
    4: {
        "ddp_over_parts": ({"replica": 0, "part": 1}, [0, 1], True),
        "fsdp2_with_tensor_parallelism": ({"shard": 0, "part": 1}, [0, 1], False),
        "ddp_in_stages": ({"replica": 0, "stages": [1]}, [0], True),
        "fsdp2_in_stages": ({"shard": 1, "stages": [0, 2]}, [0], False),
        "parts_in_stages": ({"part": 1, "stages": [0]}, [0, 1], True),
    },
}


@pytest.fixture
def incidents_of(request, tmp_path):
    def launch(faults, stacks, **more):
        options = ("--stall-seconds", 5)
        run = request.getfixturevalue("torchrun")
        run("mesh_faults.py", faults, *stacks, options=options, patience=6, **more)
        return json.loads((tmp_path / "report.json").read_text())

    return launch


def comment_at(site):
    return site and Path(site["file"]).read_text().splitlines()[site["line"] - 1].split("# ")[-1]


def position(incident):
    (at,) = incident["origin_positions"] or [{}]
    return {key: at[key] for key in at if key != "rank" and at[key] not in (None, [])}


def blame(incident):
    cause = incident["cause"]
    return incident["kind"], incident["origin_ranks"], cause["phase"], comment_at(cause["site"])


@pytest.mark.parametrize("ranks", STACKS)
def test_spikes_drift_and_stalls_are_named_and_nothing_else(incidents_of, ranks):
    incidents = incidents_of(FAULTS, STACKS[ranks], ranks=ranks)
    for number, (stack, (place, given_the_batch, has_an_equal)) in enumerate(STACKS[ranks].items()):
        own = [each for each in incidents if each["attempt_number"] == number + 1]
        own.sort(key=lambda each: each["step"])
        assert [(each["step"], *blame(each)) for each in own] == [
            # That loop never reduces the weights that it replicates.
            *[(0, "replica_drift", [], None, None)] * (stack == "sequence_parallel"),
            (22, "gradient_spike", [1], "backward", "amplifies"),
            (36, "gradient_spike", given_the_batch, "input", None),
            *[(38, "replica_drift", [], None, None)] * has_an_equal,
            (41, "rank_stall", [1], None, "lingers"),
        ], stack
        assert position(own[-1]) == place, stack


@pytest.mark.parametrize("stack", ["by_hand", "replicated", "tensor_parallel", "interleaved"])
def test_a_conflict_gets_both_lines(incidents_of, stack):
    (incident,) = incidents_of("conflict:2", [stack], status=1)
    assert blame(incident) == ("version_conflict", [1], None, "writes")
    assert (incident["step"], comment_at(incident["cause"]["saved_site"])) == (2, "saves")


def test_a_rank_that_only_receives_a_nan_is_not_blamed(request, tmp_path):
    script = Path(__file__).parent / "jobs/scripts_on_two_ranks.py"
    request.getfixturevalue("torchrun")(script)
    incidents = json.loads((tmp_path / "report.json").read_text())
    assert sorted((each["global_step"], *blame(each)) for each in incidents) == [
        (3, "nonfinite", [1], "forward", "fault"),
        (103, "nonfinite", [0], "forward", "fault"),
        (203, "nonfinite", [], "reduce", None),
        (303, "nonfinite", [1], "forward", "fault"),
        (403, "nonfinite", [1], "after_backward", "fault"),
        (503, "nonfinite", [0], "forward", "fault"),
    ]
