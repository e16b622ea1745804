"""FSDP and DeepSpeed: each kind of fault, a large model, and trainers that others have written."""

import functools
import importlib.util
import json
import os
import socket
import sys
from pathlib import Path

import pytest

from agent.conftest import torchrun  # noqa: F401
from agent.stack_checks import check_stacks
from cli.harness import gradaudit

JOBS = Path(__file__).parent / "jobs"
TRAINER = JOBS / "trainer_on_a_stack.py"
ENV = {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}
pytestmark = pytest.mark.timeout(0)  # Each job has a limit of its own.


def require(stacks):
    if "zero" in stacks and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs deepspeed")


@pytest.fixture
def launch(request):
    return functools.partial(request.getfixturevalue("torchrun"), patience=4, **ENV)


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


# Each row's ranks and variants. `PLANTINGS` sets how many faults each variant gets.
ROWS = {
    "fsdp2": (2, "fsdp2 fsdp2_offloaded_in_bf16"),
    "fsdp2 hybrid": (4, "fsdp2_hybrid"),
    "fsdp1": (2, "fsdp1 fsdp1_original_parameters_in_bf16 fsdp1_with_a_scaler fsdp1_unsharded"),
    "fsdp1 offloaded": (2, "fsdp1_offloaded"),
    "fsdp1 hybrid": (4, "fsdp1_hybrid"),
    "zero 0 to 2": (2, "zero0 zero1_in_bf16 zero2 zero2_in_fp16 zero2_with_a_dynamic_scale"),
    "zero 3": (2, "zero3 zero3_offloaded_in_bf16"),
    "zero with no overflow check": (2, "zero1 zero3_in_bf16"),
}


@pytest.mark.parametrize("row", ROWS)
def test_identity_policies_and_plantings(launch, tmp_path, row):
    require(row)
    (ranks, stacks), plantings = ROWS[row], int(os.environ.get("PLANTINGS", 10))
    options = {"ranks": ranks, "plantings": plantings, "patience": 4 + plantings / 10}
    check_stacks(launch, tmp_path, stacks.split(), **options)


@pytest.mark.parametrize(
    ("stack", "deep"),
    [
        ("fsdp2", True),
        ("fsdp2_offloaded_in_bf16", True),
        ("fsdp1", False),
        ("fsdp1_original_parameters", False),
        ("zero0", True),
        ("zero2", True),
        ("zero3", False),
    ],
)
def test_faults_that_one_rank_can_explain(launch, tmp_path, stack, deep):
    require(stack)
    launch("sharded_faults.py", stack, plain=True)
    ranks = [read(tmp_path, f"results-{rank}")[stack] for rank in range(2)]

    def found(fault, *keys, rank=1):
        return [tuple(map(each.get, keys)) for each in ranks[rank][fault]["findings"]]

    for rank, runs in enumerate(ranks):
        assert not any(each["errors"] for each in runs.values())
        assert found("healthy", rank=rank) == []
        assert runs["skipped_spike"]["weights"] == runs["spike_left_out"]["weights"]
    assert found("large_input", "kind", "step", "phase") == [("gradient_spike", 30, "input")]
    assert found("amplified", "kind", "lines") == [("gradient_spike", ["amplifies"])]
    assert found("large_input", rank=0) == found("amplified", rank=0) == []
    write = ["writes", "saves"]
    assert found("conflict", "kind", "step", "lines") == [("version_conflict", 2, write)]
    assert found("poisoned_update", "step", "phase") == [(0, "optimizer")]
    assert found("silent_write", "kind", "lines") == [("silent_mutation", write)] * deep
    assert found("cut", "tensor", "lines") == [("2.up.weight", ["cuts"])] * deep
    assert found("stray_layer", "kind", "lines") == [("unregistered_parameter", ["builds"])] * deep


@pytest.mark.parametrize("stack", ["fsdp2", "fsdp1", "zero2", "zero3"])
def test_other_loops_than_the_plain_one(launch, tmp_path, stack):
    require(stack)
    launch(JOBS / "sharded_loops.py", stack, plain=True)
    peer, origin = (read(tmp_path, f"results-{rank}") for rank in range(2))
    loaded = peer.pop("loaded_nan") + origin.pop("loaded_nan")
    assert {each["tensor"] for each in loaded} == {"2.down.weight"}
    assert not any(peer.values()), peer
    for loop, findings in origin.items():
        steps = [2, 102 if loop == "resumed" else 2]
        module = None if loop.startswith("teacher") else "1"
        assert findings == [{"steps": steps, "module": module, "tensor": "", "line": "div"}], loop


# Rank 1's replica and shard, and whom drift is blamed on: nobody of two, and None with no replicas.
PLACES = {
    "fsdp2": (None, 1, None),
    "fsdp2_hybrid": (0, 1, []),
    "fsdp1": (None, 1, None),
    "fsdp1_hybrid": (0, 1, []),
    "fsdp1_hybrid_original_parameters_in_bf16": (0, 1, []),
    "fsdp1_unsharded": (1, None, [1]),
    "zero0": (1, None, [1]),
    "zero2": (1, None, [1]),
    "zero3": (None, 1, None),
}


# Three in a launch, since a rank's fourth stall would only count as a recurrence of its third.
@pytest.mark.parametrize("first", range(0, len(PLACES), 3))
def test_stalls_and_drift(launch, tmp_path, first):
    places = dict(list(PLACES.items())[first : first + 3])
    require(" ".join(places))
    options = ("--stall-seconds", 5, "--on-incident", "cat >> announced.txt")
    launch("sharded_ranks.py", *places, ranks=4, options=options)
    incidents = sorted(read(tmp_path, "report"), key=lambda each: each["time"])
    stalls = [each for each in incidents if each["kind"] == "rank_stall"]
    assert [(each["step"], each["origin_ranks"]) for each in stalls] == [(6, [1])] * len(places)
    positions = [each["origin_positions"][0] for each in stalls]
    assert [(at["replica"], at["shard"]) for at in positions] == [at[:2] for at in places.values()]
    others = [(i["kind"], i["step"], i["origin_ranks"]) for i in incidents if i not in stalls]
    blamed = [ranks for _, _, ranks in places.values() if ranks is not None]
    assert others == [("replica_drift", 2, ranks) for ranks in blamed]


@pytest.mark.parametrize("stack", ["fsdp2", "fsdp1", "zero3"])
def test_a_large_model_is_replayed_in_little_memory(launch, tmp_path, stack):
    require(stack)
    script = JOBS / "large_sharded_model.py"
    # Freed tensors then go back to the system, so that slack in the heap hides no growth.
    launch(script, stack, ranks=4, MALLOC_MMAP_THRESHOLD_="65536")
    (incident,) = read(tmp_path, "report")
    assert (incident["origin_ranks"], incident["cause"]["module"]) == ([2], "blocks.1")
    assert script.read_text().splitlines()[incident["cause"]["site"]["line"] - 1].endswith("fault")
    peaks = [read(tmp_path, f"peaks-{rank}") for rank in range(4)]
    print("peak memory in KiB, before and after:", peaks)
    assert all(after <= 1.15 * before for before, after in peaks)


def assert_names_the_norm(folder):
    (incident,) = read(folder, "report")
    assert (incident["global_step"], incident["origin_ranks"]) == (2, [1])
    cause = incident["cause"]
    assert (cause["op"], cause["module"]) == ("rsqrt", "model.layers.0.input_layernorm")
    assert "NaN" not in (folder / "weights-0.json").read_text()


TRAINERS = [
    ("trainer", "fsdp2"),
    ("trainer", "fsdp1"),
    ("trainer", "zero2"),
    ("trainer", "zero3"),
    ("accelerator", "zero3"),
]


@pytest.mark.parametrize(("trainer", "stack"), TRAINERS)
def test_a_trainers_fault_is_named_and_skipped(launch, tmp_path, trainer, stack):
    require(stack)
    launch(TRAINER, trainer, stack, options=("--on-nonfinite", "skip"))
    assert_names_the_norm(tmp_path)


@pytest.mark.parametrize(("trainer", "stack"), TRAINERS)
def test_a_healthy_trainer_is_unchanged(launch, tmp_path, trainer, stack):
    require(stack)
    launch(TRAINER, trainer, stack, plain=True, HEALTHY="1")
    plain = [read(tmp_path, f"weights-{rank}") for rank in range(2)]
    launch(TRAINER, trainer, stack, options=("--deep-every", 1), HEALTHY="1")
    assert [read(tmp_path, f"weights-{rank}") for rank in range(2)] == plain
    assert read(tmp_path, "report") == []


def test_deepspeeds_own_launcher(tmp_path):
    require("zero")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # It counts a machine's sockets as its accelerators, so the two ranks are listed in a file.
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile", "hosts"]
    launcher += ["--no_ssh_check", "--master_addr", "127.0.0.1", "--master_port", port]
    options = ("--report", "report.json", "--on-nonfinite", "skip")
    result = gradaudit(
        tmp_path, "exec", *options, "--", *launcher, TRAINER, "accelerator", "zero1", **ENV
    )
    assert (result.returncode, "internal error" in result.stderr) == (0, False), result.stderr
    assert_names_the_norm(tmp_path)
