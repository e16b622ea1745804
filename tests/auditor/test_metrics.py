"""`/metrics` against a golden file and against its page. UPDATE_GOLDEN=1 rewrites the file."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from auditor.harness import wait_for
from auditor.reports import Job, growing_layers, origin, progress
from gradaudit_auditor.metrics import METRICS

GOLDEN = Path(__file__).with_name("metrics.golden.txt")
PAGE = Path(__file__).parents[2] / "docs" / "metrics.md"
VOLATILE = re.compile(r"^(gradaudit_(last_report|store_commit|loop_lag)\S*) .*$", re.MULTILINE)


@pytest.fixture
def scrape(start, sqlite):
    auditor, job = start(sqlite), Job(4)
    flaky = origin(3, verdict="not_reproduced")
    for rank, findings in enumerate(([], [flaky], [])):
        recent = progress(range(5), {4: rank + 1.0}, global_step=105, loss_scale=1024)
        recent.layers.CopyFrom(growing_layers(1))
        batch = job.batch(rank, recent, *findings, goodbye=rank == 2, agent_errors=rank)
        batch.dropped["queue_full"] = 2
        auditor.stream(batch)
    wait_for(lambda: auditor.metric("reports_dropped_total") == 6)
    wait_for(lambda: auditor.metric("layer_steps_to_limit"))
    return auditor.scrape()


def test_the_scrape_is_as_recorded(scrape):
    ours = "".join(line for line in scrape.splitlines(keepends=True) if "gradaudit_" in line)
    stable = VOLATILE.sub(r"\1 VOLATILE", ours)
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(stable)
    assert stable == GOLDEN.read_text()


@pytest.mark.skipif(shutil.which("promtool") is None, reason="promtool is not installed")
def test_promtool_has_no_complaint(scrape):
    subprocess.run(["promtool", "check", "metrics"], input=scrape, text=True, check=True)


def test_the_page_lists_every_metric_with_its_type_and_labels():
    rows = re.findall(r"^\| `gradaudit_(\w+)` \| (\w+) \|(.*?)\|", PAGE.read_text(), re.MULTILINE)
    assert [(name, kind, re.findall(r"\w+", labels)) for name, kind, labels in rows] == [
        (name, "counter" if name.endswith("_total") else "gauge", labels.split())
        for name, labels, _ in METRICS
    ]


def test_a_healthy_run_starts_at_zero(start, sqlite):
    auditor = start(sqlite)
    auditor.stream(Job().batch(0))
    wait_for(lambda: auditor.metric("incidents_total", run="train") is not None)
    assert auditor.metric("incidents_total", run="train", kind="nonfinite", severity="error") == 0


def test_ten_thousand_growing_layers_make_four_series(start, sqlite):
    auditor, recent = start(sqlite), progress(range(5))
    recent.layers.CopyFrom(growing_layers(10_000))
    auditor.stream(Job().batch(0, recent))
    assert wait_for(lambda: auditor.metric("layer_steps_to_limit")) == 4 * 900


def test_suspects_are_capped_and_a_finished_run_leaves(start, sqlite):
    auditor, job = start(sqlite), Job(20)
    for rank in range(20):
        auditor.deliver(job.batch(rank, origin(3)))
    assert auditor.metric("suspect_rank_incidents") == 8
    auditor.skew = 1000
    wait_for(lambda: auditor.metric("run_info") is None)
    auditor.deliver(job.batch(0, origin(30, line=2)))
    assert auditor.metric("incidents_total") == 2
