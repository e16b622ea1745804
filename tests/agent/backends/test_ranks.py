"""Real ranks under torchrun and the wrapper, with a real auditor."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cli.harness import GRADAUDIT, TWO_RANKS, background, environment, gradaudit, query, wait_until

RANKS_SCRIPT = Path(__file__).parents[1] / "jobs" / "ranks.py"


def read(folder, name="report.json"):
    return json.loads((folder / name).read_text())


def only_incident(folder):
    (incident,) = read(folder)
    return incident


def line_with(comment):
    lines = RANKS_SCRIPT.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(comment))


def assert_names_the_division(incident, step=2, module=""):
    assert (incident["kind"], incident["step"], incident["origin_ranks"]) == (
        "nonfinite",
        step,
        [1],
    )
    cause = incident["cause"]
    assert (cause["op"], cause["module"], cause["site"]["line"]) == (
        "div",
        module,
        line_with("# fault"),
    )


def weights(folder, ranks):
    return [read(folder, f"weights-{rank}.json") for rank in range(ranks)]


# At 1000, the first two steps of each model are audited in depth and the others are not.
@pytest.mark.parametrize("deep_every", [1000, pytest.param(1, marks=pytest.mark.slow)])
def test_healthy_training_is_bit_identical_in_every_configuration(torchrun, tmp_path, deep_every):
    torchrun("identity.py", "plain", ranks=3, plain=True)
    torchrun("identity.py", "audited", ranks=3, options=("--deep-every", deep_every))
    for rank in range(3):
        assert read(tmp_path, f"audited-{rank}.json") == read(tmp_path, f"plain-{rank}.json")
    assert read(tmp_path) == []


@pytest.mark.timeout(0)  # The job's own limit grows with the count.
def test_a_fault_at_a_random_rank_step_and_op_is_always_named(torchrun, tmp_path):
    count = int(os.environ.get("PLANTINGS", 30))
    torchrun("plantings.py", 0, count, plain=True, patience=2 + count / 200)
    results = [
        each for rank in range(2) for each in read(tmp_path, f"plantings-{rank}.json").items()
    ]
    assert sum(len(result["planted"]) for _, result in results) == count
    assert [each for each in results if each[1]["named"] != each[1]["planted"]] == []


@pytest.mark.timeout(0)
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_fault_in_any_part_of_the_step_is_named(tmp_path, ranks):
    count = int(os.environ.get("PLANTINGS", 6))
    launcher = ["-m", "torch.distributed.run", *TWO_RANKS] if ranks > 1 else []
    command = [
        sys.executable,
        *launcher,
        RANKS_SCRIPT.with_name("step_plantings.py"),
        "0",
        str(count),
    ]
    ended = subprocess.run(
        command,
        cwd=tmp_path,
        env=environment(),
        capture_output=True,
        text=True,
        timeout=240 + 10 * count,
    )
    assert ended.returncode == 0, ended.stderr
    files = (read(tmp_path, f"step-plantings-{rank}.json") for rank in range(ranks))
    results = [each for file in files for each in file.items()]
    assert sum(len(result["planted"]) for _, result in results) == 5 * count
    assert [each for each in results if each[1]["named"] != each[1]["planted"]] == []


@pytest.mark.slow
def test_thousands_of_steps_with_nan_weights_are_one_incident(torchrun, tmp_path):
    torchrun("ranks.py", "long_after_the_fault")
    incident = only_incident(tmp_path)
    assert_names_the_division(incident)
    assert (incident["count"], incident["received_ranks"]) == (1998, [0])


@pytest.mark.slow
def test_skip_ends_like_a_script_that_leaves_the_step_out(torchrun, tmp_path):
    torchrun("ranks.py", "skipped_by_hand", ranks=3, plain=True)
    by_hand = weights(tmp_path, 3)
    torchrun("ranks.py", "one_bad_batch", ranks=3, options=("--on-nonfinite", "skip"))
    assert weights(tmp_path, 3) == by_hand
    assert_names_the_division(only_incident(tmp_path))


def test_stop_is_not_undone_by_restarts_and_its_capsule_replays(torchrun, tmp_path):
    options = ("--on-nonfinite", "stop", "--max-restarts", 3)
    torchrun("ranks.py", "one_bad_batch", options=options, status=86)
    incident = only_incident(tmp_path)
    assert_names_the_division(incident)
    assert (tmp_path / "starts-0").read_text() == "started\n"
    assert "NaN" not in (tmp_path / "weights-1.json").read_text()
    replayed = gradaudit(tmp_path, "replay", incident["id"])
    assert (replayed.returncode, "0 by 0" in replayed.stdout) == (0, True), replayed


@pytest.mark.parametrize(
    ("scenario", "status", "step"),
    [
        ("peer_crashes_during_the_diagnosis", 1, 2),
        pytest.param("all_raise_on_the_mean_loss", 1, 2, marks=pytest.mark.slow),
        pytest.param("spreads_through_a_collective", 0, 2, marks=pytest.mark.slow),
        pytest.param("after_a_join", 0, 7, marks=pytest.mark.slow),
        pytest.param("loader_workers", 0, 2, marks=pytest.mark.slow),
    ],
)
def test_the_origin_alone_is_named(torchrun, tmp_path, scenario, status, step):
    torchrun("ranks.py", scenario, status=status)
    assert_names_the_division(only_incident(tmp_path), step)


@pytest.mark.slow
def test_ranks_that_a_script_spawns_itself(tmp_path):
    command = ("exec", "--report", "report.json", "--", sys.executable, RANKS_SCRIPT, "spawn")
    assert gradaudit(tmp_path, *command).returncode == 0
    assert_names_the_division(only_incident(tmp_path))


@pytest.mark.slow
def test_an_overflow_on_the_wire_names_the_rank_whose_share_overflows(torchrun, tmp_path):
    torchrun("ranks.py", "overflows_on_the_wire")
    incident = only_incident(tmp_path)
    assert (incident["step"], incident["origin_ranks"], incident["cause"]["phase"]) == (
        2,
        [1],
        "reduce",
    )


def test_drift_names_the_step_the_rank_and_the_parameter(torchrun, tmp_path):
    torchrun("ranks.py", "one_parameter_drifts", ranks=3)
    incident = only_incident(tmp_path)
    assert (incident["kind"], incident["step"], incident["origin_ranks"]) == (
        "replica_drift",
        3,
        [2],
    )
    assert incident["cause"]["tensor"] == "last.weight"


def test_a_stall_names_the_line_and_resolves(tmp_path):
    os.mkfifo(tmp_path / "release")
    command = [
        GRADAUDIT,
        "run",
        "--stall-seconds",
        2,
        *TWO_RANKS,
        RANKS_SCRIPT,
        "one_rank_is_stuck",
    ]
    with background(tmp_path, command) as job:
        job.wait_for("ranks attached")

        def blamed():
            incidents = query(tmp_path, "incidents")
            return [each for each in incidents if each["step"] == 2 and each["cause"]["site"]]

        (stall,) = wait_until(blamed, "the stall")
        assert (stall["kind"], stall["origin_ranks"]) == ("rank_stall", [1])
        assert stall["cause"]["site"]["line"] == line_with("# stuck")
        (tmp_path / "release").write_text("")
        assert job.finish() == 0
    assert query(tmp_path, "show", stall["id"])["resolved"]


@pytest.mark.slow
def test_an_unsupported_stack_is_said_and_trains_on(torchrun):
    assert "several meshes or dimensions" in torchrun("ranks.py", "unsupported", ranks=1).stderr


@pytest.mark.slow
def test_fsdp_skips_like_a_script_that_leaves_the_step_out(torchrun, tmp_path):
    torchrun("ranks.py", "sharded", ranks=4, plain=True, BY_HAND="1")
    by_hand = weights(tmp_path, 4)
    torchrun("ranks.py", "sharded", ranks=4, options=("--on-nonfinite", "skip"))
    assert weights(tmp_path, 4) == by_hand
    assert_names_the_division(only_incident(tmp_path), module="blocks.1")


def test_errors_inside_the_agent_strand_no_peer_of_a_sharded_model(tmp_path):
    ranks = (*TWO_RANKS[:-1], 3)
    command = (
        "run",
        "--report",
        "report.json",
        *ranks,
        RANKS_SCRIPT,
        "sharded_with_a_broken_agent",
    )
    result = gradaudit(tmp_path, *command)
    assert (result.returncode, "NonFinite detector failed" in result.stderr) == (0, True), (
        result.stderr
    )
    assert_names_the_division(only_incident(tmp_path), module="blocks.1")


@pytest.mark.slow
def test_hybrid_sharding_stops_with_clean_weights(torchrun, tmp_path):
    torchrun("ranks.py", "hybrid_sharded", ranks=4, options=("--on-nonfinite", "stop"), status=86)
    assert_names_the_division(only_incident(tmp_path), module="blocks.1")
    assert math.isfinite(sum(sum(row) for row in weights(tmp_path, 4)[1][0]))


def test_a_rank_with_no_samples_is_the_origin_of_what_it_has_sent(torchrun, tmp_path):
    torchrun("ranks.py", "sent_by_a_rank_with_no_samples")
    incident = only_incident(tmp_path)
    assert (incident["step"], incident["origin_ranks"], incident["cause"]["op"]) == (2, [1], "mean")
    assert incident["cause"]["site"]["line"] == line_with("# no samples")
