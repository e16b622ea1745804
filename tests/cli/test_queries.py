"""The commands that read: lists, `show` and `export`, over a store that a real import filled."""

import json
import os
import pty
import re
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from cli.harness import GRADAUDIT, auditor, background, environment, in_process, query
from cli.stand_in import SUMMARY, batch, identity, site
from gradaudit_auditor.offline import import_batches
from gradaudit_cli.commands.values import parse_since
from gradaudit_cli.render.explanation import sparkline
from gradaudit_cli.render.text import ranges
from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1 import ingest_pb2 as wire
from gradaudit_protos.v1.ingest_pb2_grpc import IngestStub

HOSTILE = "[bold red]x[/]\x1b[2J\x9b1m\nforged :smile: \u202e"
SPELT_OUT = r"[bold red]x[/]\x1b[2J\x9b1m\nforged :smile: \u202e"
NOON = 1_700_049_600

NONFINITE = """\
error[nonfinite]: sqrt has an infinite slope at 0
  at global step 40003 (step 3 of this attempt) on rank 1 (node-17)
  incident {id} of run tv, 2023-11-15T12:00:00Z

   --> train.py:15 in loss_of
 13 | def loss_of(x):
 14 |     spread = x.var()
 15 |     return spread.sqrt()
    |     ^^^^^^^^^^^^^^^^^^^^ SqrtBackward0 made the value

  why         The slope of sqrt at 0 is infinite.
  fix         Add an epsilon.

  cause       SqrtBackward0 in the backward pass, module head, tensor head.weight
  operands    self: float32[8, 1], from 0 to 2.5, 3 zeros
  batch       images, samples 2-3, 7, micro-batch 0
  path        SqrtBackward0 -> VarBackward0
  parameters  head.weight and 3 more
  stack       train.py:15 in loss_of
              train.py:40 in main

  ranks       born on rank 1; rank 0 only received it
  grad norm   ▁▃·█  1 to 8 in the 4 steps before

  verdict     reproduced: a replay of the step made it again, so it comes from the data or the code
  weights     poisoned
              last clean after global step 40002, at 2023-11-15T11:59:59Z
              restart from a checkpoint that is no later than that
  replay      gradaudit replay {id}
  job         script train.py, torch 2.13.0
"""


def fill(folder: Path, *batches: wire.Batch) -> None:
    (folder / ".gradaudit/store").mkdir(parents=True, exist_ok=True)
    for run_id in {one.rank.run_id for one in batches}:
        of_run = [one for one in batches if one.rank.run_id == run_id]
        store = folder / ".gradaudit/store/node.1.db"
        assert import_batches(store, of_run, wire.RunEnd(run_id=run_id)) == 0


@pytest.fixture
def diagnosed(tmp_path) -> str:
    """The id of a fully explained incident, whose capsule was written elsewhere and moved."""
    capsule = tmp_path / ".gradaudit/capsules/step3.capsule"
    capsule.parent.mkdir(parents=True)
    capsule.write_bytes(b"private tensors")
    evidence = wire.Evidence(
        why="The slope of sqrt at 0 is infinite.",
        fix="Add an epsilon.",
        operands=[
            wire.Operand(name="self", shape=[8, 1], dtype="float32", min=0, max=2.5, zeros=3)
        ],
        argument="images",
        samples=[2, 3, 7],
        micro_batch=0,
        path=["SqrtBackward0", "VarBackward0"],
        parameters=["head.weight"],
        parameter_count=4,
        stack=[site(), wire.Site(file="train.py", line=40, function="main")],
        norm_history=[1, 2, float("nan"), 8],
        weights_poisoned=True,
        last_clean_step=2,
        last_clean_global_step=40002,
        last_clean_time=NOON - 1,
        capsule="/elsewhere/.gradaudit/capsules/step3.capsule",
    )
    cause = wire.Cause(
        phase="backward", op="SqrtBackward0", module="head", tensor="head.weight", site=site()
    )
    first, second = (identity(rank, world_size=2, run_name="tv") for rank in (0, 1))
    fill(
        tmp_path,
        batch(second, global_step=40003, time=NOON, cause=cause, evidence=evidence),
        batch(first, role=wire.ROLE_RECEIVED, time=NOON),
    )
    return query(tmp_path, "incidents")[0]["id"]


def test_show_explains_a_nan(tmp_path, diagnosed):
    whole = NONFINITE.format(id=diagnosed)
    assert in_process(tmp_path, "show", diagnosed[:5], "--all").stdout == whole
    short = re.sub(r"(?m)^  (operands|path|parameters|steps) .*\n", "", whole)
    more = f"  more        gradaudit show {diagnosed} --all\n"
    assert in_process(tmp_path, "show", diagnosed[:5]).stdout == short + more
    assert query(tmp_path, "show", "latest")["id"] == diagnosed


def test_show_explains_the_other_kinds(tmp_path):
    cause = wire.Cause(writer="ddp_buffer_sync", site=site(20), saved_site=site(10))
    findings = {
        "version_conflict": {
            "cause": cause,
            "evidence": wire.Evidence(saved_version=1, current_version=2),
        },
        "silent_mutation": {"cause": None, "evidence": wire.Evidence(between=[site(5), site(9)])},
        "missing_gradient": {},
        "unregistered_parameter": {},
        "scaler_overflow": {"count": 4, "last_round": 9, "evidence": wire.Evidence(loss_scale=512)},
        "gradient_spike": {"evidence": wire.Evidence(norm=5000, usual_norm=2)},
        "rank_stall": {"evidence": wire.Evidence(waited_seconds=301, collective_failed=True)},
    }
    fill(
        tmp_path,
        *(
            batch(
                identity(run_id=k, world_size=2 if k == "rank_stall" else 1),
                kind=k,
                verdict="",
                **f,
            )
            for k, f in findings.items()
        ),
    )
    shown = {
        found["kind"]: in_process(tmp_path, "show", found["id"], "--all").stdout
        for found in query(tmp_path, "incidents")
    }
    wanted = {
        "version_conflict": [
            "^ written here",
            "^ saved for the backward pass here",
            "written by DDP's buffer broadcast",
            "1 when it was saved, 2 when it was needed",
        ],
        "silent_mutation": ["^ the write comes after this line", "^ and before this one"],
        "missing_gradient": ["^ the gradient is cut here"],
        "unregistered_parameter": ["^ built here"],
        "scaler_overflow": ["4 touched, up to step 9", "loss scale  512"],
        "gradient_spike": ["5e+03 in this step, 2 usually"],
        "rank_stall": ["rank 0 waited", "301 s, and then the collective failed"],
    }
    for kind, phrases in wanted.items():
        assert [phrase for phrase in phrases if phrase not in shown[kind]] == [], shown[kind]


def test_a_job_of_one_process_is_not_told_of_ranks(tmp_path):
    fill(tmp_path, batch(identity(), evidence=wire.Evidence(action="skip", weights_poisoned=False)))
    commands = ("runs", "incidents", "show latest")
    output = "".join(in_process(tmp_path, *command.split()).stdout for command in commands)
    assert "at step 3 on node-17" in output
    assert "clean; the step was skipped\n" in output
    assert "rank" not in output.lower()


def test_export_holds_tensors_only_when_asked(tmp_path, diagnosed):
    text = (tmp_path / in_process(tmp_path, "export", diagnosed).stdout.strip()).read_text()
    assert "return spread.sqrt()" in text
    assert "torch 2.13.0" in text
    assert "private tensors" not in text
    assert json.loads(text.partition("as JSON:")[2])["id"] == diagnosed
    in_process(tmp_path, "export", diagnosed, "--tensors", "--output", "all.zip")
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        assert archive.read("step3.capsule") == b"private tensors"
        assert SUMMARY in archive.read(f"incident-{diagnosed}.txt").decode()


def test_a_file_that_is_no_capsule_is_neither_exported_nor_replayed(tmp_path):
    (tmp_path / "notes").write_text("private")
    fill(tmp_path, batch(identity(), evidence=wire.Evidence(capsule=str(tmp_path / "notes"))))
    for arguments, status in (("export latest --tensors", 1), ("replay latest", 4)):
        result = in_process(tmp_path, *arguments.split())
        assert result.returncode == status
        assert "has no capsule" in result.stderr
    assert in_process(tmp_path, "replay", "0123abcd").returncode == 4


def test_a_jobs_text_stays_text(tmp_path):
    place = wire.Site(file=HOSTILE, line=1, function=HOSTILE, source=[HOSTILE], source_start=1)
    finding = batch(
        identity(run_name=HOSTILE, host=HOSTILE, job={HOSTILE: HOSTILE}),
        summary=HOSTILE,
        verdict="not_reproduced",
        cause=wire.Cause(op=HOSTILE, module=HOSTILE, site=place),
        evidence=wire.Evidence(why=HOSTILE, parameters=[HOSTILE], stack=[place]),
    )
    fill(tmp_path, finding)
    for arguments in ("runs", "incidents", "hosts", "show latest"):
        output = in_process(tmp_path, *arguments.split(), FORCE_COLOR="1").stdout
        assert SPELT_OUT in output
        assert output.replace("\n", "").isprintable()
        assert "\nforged" not in output
    assert query(tmp_path, "show", "latest")["summary"] == HOSTILE


def test_a_narrow_terminal_gets_colour_and_whole_ids(tmp_path, diagnosed):
    ours, theirs = pty.openpty()
    env = environment(TERM="xterm", COLUMNS="80")
    for table in ("incidents", "runs"):
        subprocess.run([GRADAUDIT, table], cwd=tmp_path, env=env, stdout=theirs, check=True)
    output = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert "\x1b[" in output
    assert diagnosed in output
    assert "poisoned at 40003" in output


def test_filters_and_pages(tmp_path):
    now = time.time()
    fill(
        tmp_path,
        batch(identity(run_id="a", run_name="old"), 1, time=now - 7200),
        batch(identity(run_id="b", run_name="new"), 2, time=now - 120),
        batch(identity(run_id="b", run_name="new"), 5, time=now - 60, kind="missing_gradient"),
    )

    def steps(*flags: str) -> list[int]:
        return [found["step"] for found in query(tmp_path, "incidents", *flags)]

    assert steps("--limit", "0") == [5, 2, 1]
    assert steps("--name", "old") == [1]
    assert steps("--kind", "nonfinite", "--since", "1h") == [2]
    first = in_process(tmp_path, "incidents", "--limit", "2", "--json")
    assert len(json.loads(first.stdout)) == 2
    assert steps("--page", first.stderr.split()[-1]) == [1]


def test_follow_prints_each_incident_once_also_a_late_one(tmp_path):
    with (
        auditor(tmp_path, "--insecure") as (address, _),
        Credentials().open_channel(address) as channel,
    ):
        deliver = IngestStub(channel).Deliver
        deliver(batch(identity(), 3), timeout=60)
        command = [GRADAUDIT, "incidents", "--follow", "--json", "--auditor", address]
        with background(tmp_path, command) as follower:
            follower.wait_for('"step": 3')
            deliver(batch(identity(run_id="late"), 7, time=NOON), timeout=60)
            follower.wait_for('"step": 7')
            assert [json.loads(line)["step"] for line in follower.stdout.splitlines()] == [3, 7]


def test_what_is_typed_outranks_the_environment(tmp_path, diagnosed):
    (found,) = query(tmp_path, "incidents", "--dir", ".gradaudit", GRADAUDIT_DB="absent.db")
    assert found["id"] == diagnosed


def test_neither_queries_nor_the_wrapper_import_torch(tmp_path, diagnosed):
    for arguments in ("show latest", "incidents", "run --deep-evry 1 train.py", "exec -- true"):
        command = [sys.executable, "-X", "importtime", "-m", "gradaudit_cli", *arguments.split()]
        result = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True)
        imported = {line.split(b"|")[-1].strip() for line in result.stderr.splitlines()}
        assert b"click" in imported
        assert b"torch" not in imported


def test_small_pieces():
    assert parse_since("2023-11-15T12:00:00Z") == parse_since("2023-11-15T13:00+01:00") == NOON
    assert parse_since("2023-11-15 12:00") == NOON
    assert ranges(range(0, 16384, 2)) == "0, 2, 4, 6, 8, 10, 12, 14 and 8,184 more"
    assert sparkline([1.0, 1.01, 0.0, 1.0]) == "▁▁▁▁"
