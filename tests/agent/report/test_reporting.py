"""What the reporter's thread keeps, drops and tries again."""

import time
from collections import Counter

from agent.findings import read_findings
from gradaudit.options import Options
from gradaudit.ranks.peers import PeerState
from gradaudit.report.outbox import Outbox
from gradaudit.report.progress import ModelProgress, Round
from gradaudit.report.reporter import Reporter
from gradaudit.report.spool import Spool
from gradaudit.report.stalls import Stalls
from gradaudit_protos.v1.ingest_pb2 import Batch, Finding, Model, Rank


def test_a_finding_is_spooled_once_the_disk_is_back(tmp_path):
    (tmp_path / "spool").touch()
    outbox = Outbox(Spool(tmp_path, "process"), Counter())
    outbox.put(Finding(id="first"), None)
    outbox.write_spool(lambda finding: Batch(findings=[finding]))
    assert outbox.all_spooled(), "training must not wait for a disk that has failed"
    (tmp_path / "spool").unlink()
    outbox.write_spool(lambda finding: Batch(findings=[finding]))
    assert [finding.id for _, finding in read_findings(tmp_path)] == ["first"]


def test_stalls_are_still_found_after_a_failed_collective_that_the_script_survived():
    published, progress = [], ModelProgress(Model(key="model"), PeerState())
    stalls = Stalls(1, published.append)
    stalls.collective_failed(progress, None)
    stalls.check([progress], 0)
    progress.next_round()
    stalls.check([progress], 0)
    progress.peers.waiting_since = time.monotonic() - 2
    stalls.check([progress], 0)
    assert [(each.round, each.resolved) for each in published] == [(0, False), (1, False)]


def test_a_sweep_reports_progress_only_for_its_latest_models(tmp_path):
    reporter = Reporter(Rank(report_seconds=1), Options(dir=tmp_path), None)
    models = [ModelProgress(Model(key=str(number)), PeerState()) for number in range(100)]
    for progress in models:
        progress.removed = progress is not models[0]
        reporter.follow(progress)
    models[1].add(Round(0, 1.0, 1.0, 0))
    assert reporter._current_models() == models[:2] + models[-8:]
    reporter.close()
