"""A sweep and a resumed run, as `runs`, `incidents` and `show` print them."""

import re

import pytest

from cli.harness import in_process, query
from cli.stand_in import batch, identity, site
from gradaudit_auditor.offline import import_batches
from gradaudit_protos.v1 import ingest_pb2 as wire

NOON = 1_700_049_600
SAME_LINE = wire.Cause(phase="forward", op="aten.div", site=site())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def fault(run_id, name, step, attempt=1, **fields):
        rank = identity(
            run_id=run_id, run_name=name, attempt_id=str(attempt), attempt_started=attempt
        )
        return batch(rank, step, **{"cause": SAME_LINE, "time": NOON + step} | fields)

    skip, poison = {"action": "skip", "weights_poisoned": False}, {"weights_poisoned": True}
    healthy = batch(identity(run_id="bbbb2222cccc", run_name="sweep-lr2"))
    healthy.ClearField("findings")
    resumed = [
        fault("resumed", "long", step, 2, global_step=20 + step, evidence=skip, time=NOON + 99)
        for step in (3, 13, 14)
    ]
    resumed[-1].progress.add(model="model", step=40, round=40, global_step=60)
    from_checkpoint = {"cause": wire.Cause(phase="weights", tensor="w"), "time": NOON + 500}
    batches = [
        fault("aaaa1111cccc", "sweep-lr1", 23, global_step=23, evidence=poison),
        fault("bbbb1111cccc", "sweep-lr2", 5, count=3, last_round=7, evidence=skip),
        healthy,
        fault("literal", "sweep-lr[1]", 1),
        fault("resumed", "long", 23, global_step=23, evidence={"action": "stop"}),
        *resumed,
        fault("tuned", "tune", 0, global_step=30, evidence=poison, **from_checkpoint),
    ]
    path = tmp_path_factory.mktemp("sweep")
    assert import_batches(path / ".gradaudit/store/node.1.db", batches) == 0
    return path


def rows(folder, *arguments) -> list[dict[str, str]]:
    heading, *lines = in_process(folder, *arguments).stdout.splitlines()
    return [
        dict(zip(heading.split(), re.split(r"\s{2,}", line.strip()), strict=True)) for line in lines
    ]


def test_poisoned_skipping_and_healthy_runs_differ_and_twins_are_told_apart(folder):
    listed = rows(folder, "runs", "--name", "sweep-lr?")
    assert {row["NAME"]: (row["SKIPPED"], row["WEIGHTS"]) for row in listed} == {
        "sweep-lr1": ("0", "poisoned at 23"),
        "sweep-lr2#bbbb1111": ("3", "-"),
        "sweep-lr2#bbbb2222": ("0", "-"),
    }


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("sweep-lr2", ["bbbb1111cccc", "bbbb2222cccc"]),
        ("sweep-lr2#bbbb2", ["bbbb2222cccc"]),
        ("sweep-lr[1]", ["literal"]),
        ("sweep-lr[13]", ["aaaa1111cccc"]),
        ("resumed", ["resumed"]),
    ],
)
def test_a_name_a_pattern_or_an_id_selects_runs(folder, name, ids):
    assert sorted(run["id"] for run in query(folder, "runs", "--name", name)) == ids


def test_latest_is_looked_for_among_the_runs_that_match(folder):
    assert query(folder, "show", "latest")["run"] == "tune"
    assert query(folder, "show", "latest", "--name", "sweep-*")["run"] == "sweep-lr1"
    result = in_process(folder, "show", "latest", "--name", "sweep-lr2#bbbb2222")
    assert result.returncode == 1
    assert "no incidents of a run that matches 'sweep-lr2#bbbb2222'" in result.stderr


@pytest.mark.parametrize(
    ("command", "status", "output"),
    [
        ("runs", 0, ""),
        ("incidents", 0, ""),
        ("incidents --json", 0, "[]\n"),
        ("show latest", 1, ""),
    ],
)
def test_a_name_that_matches_no_run_gets_the_nearest(folder, command, status, output):
    result = in_process(folder, *command.split(), "--name", "Swep-lr1")
    assert (result.returncode, result.stdout) == (status, output)
    assert "no run matches 'Swep-lr1'; the nearest: sweep-lr1, " in result.stderr


def test_a_name_that_is_no_near_miss_gets_what_helps(folder):
    def said(name: str) -> str:
        return in_process(folder, "incidents", "--name", name).stderr

    assert "the nearest: long\n" in said("LON")
    assert "the newest: " in said("zzz")
    assert "fits 2 runs" in said("sweep-lr2#bbbb")
    assert in_process(folder, "incidents", "--name", "sweep-lr2#bbbb2").stdout == "No incidents.\n"


def test_a_resumed_run_reads_as_its_logs_do(folder):
    assert rows(folder, "runs", "--name", "long")[0]["STEP"] == "60 (40)"
    second, first = rows(folder, "incidents", "--name", "long")
    assert (second["STEP"], second["ATTEMPT"], second["REPEATS"]) == ("23 (3)", "2", first["ID"])
    shown = in_process(folder, "show", second["ID"], "--all").stdout
    for phrase in (
        "at global step 23 (step 3 of this attempt)",
        "of run long, attempt 2,",
        "3 touched, up to global step 34",
        "2 more times, at global steps 33-34",
        f"attempt 2 repeats incident {first['ID']} of attempt 1",
        "clean; 3 steps skipped",
    ):
        assert phrase in shown
    assert "it came back in attempt 2" in in_process(folder, "show", first["ID"]).stdout


def test_a_start_from_a_poisoned_checkpoint_names_the_incident_behind_it(folder):
    (earlier,) = query(folder, "incidents", "--name", "sweep-lr1")
    line = f"is from run sweep-lr1: incident {earlier['id']} poisoned its weights at step 23"
    assert line in " ".join(in_process(folder, "show", "latest").stdout.split())
