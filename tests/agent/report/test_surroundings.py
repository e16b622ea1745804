"""What the agent makes of its launcher, its loader's signals and gRPC."""

import logging
import os
import signal

import pytest
import torch

from auditor.harness import ThreadAuditor, wait_for
from cli.harness import query
from cli.mishaps import paste, suggested_commands
from cli.reporting_job import fault
from cli.stand_in import SUMMARY, identity
from deploy.rig import make_secrets
from gradaudit.deadline import diagnosing
from gradaudit.options import Options
from gradaudit.ranks import identity as identity_module
from gradaudit.report.reporter import Reporter


def test_a_loaders_handler_waits_until_the_diagnosis_is_over():
    def worker_died(_number, _frame):
        raise RuntimeError("DataLoader worker is killed")

    steps, before = [], signal.signal(signal.SIGCHLD, worker_died)
    try:
        with pytest.raises(RuntimeError, match="worker is killed"), diagnosing():
            signal.raise_signal(signal.SIGCHLD)
            steps.append("diagnosed")
    finally:
        assert signal.signal(signal.SIGCHLD, before) is worker_died
    assert steps == ["diagnosed"]


@pytest.mark.parametrize(("local", "node_only"), [(None, True), ("2", True), ("4", False)])
def test_only_a_launcher_that_says_so_has_all_ranks_on_this_node(monkeypatch, local, node_only):
    monkeypatch.setattr(os, "environ", {"LOCAL_WORLD_SIZE": local} if local else {})
    monkeypatch.setattr(identity_module, "rank_and_world_size", lambda: (0, 4))
    monkeypatch.setattr(identity_module.RunIdentity, "_agreed", lambda _: {})
    run = identity_module.RunIdentity(Options())
    assert run.describe_rank(Options(), torch.device("cpu")).node_only == node_only


def test_a_wrong_certificate_is_named_and_the_finding_can_be_sent_later(
    tmp_path, caplog, monkeypatch
):
    (tmp_path / "other").mkdir()
    ours, theirs = (make_secrets(each, "127.0.0.1") for each in (tmp_path, tmp_path / "other"))
    tls = {"tls_cert": str(theirs / "tls.crt"), "tls_key": str(theirs / "tls.key")}
    auditor = ThreadAuditor(str(tmp_path / "auditor.db"), **tls)
    options = Options(dir=tmp_path / "my dir", auditor=auditor.addresses.listen)
    try:
        with caplog.at_level(logging.WARNING, "gradaudit"):
            monkeypatch.setenv("GRADAUDIT_TLS_CA", str(ours / "ca.crt"))
            reporter = Reporter(identity(), options, None)
            reporter.publish(fault(reporter))
            wait_for(lambda: "the TLS handshake failed" in caplog.text)
            reporter.close()
        assert SUMMARY in caplog.text
        paste(*suggested_commands(caplog.text), tmp_path, GRADAUDIT_TLS_CA=str(theirs / "ca.crt"))
    finally:
        auditor.close()
    (run,) = query(tmp_path, "runs", "--db", "auditor.db")
    assert (run["errors"], run["complete"]) == (1, True)
