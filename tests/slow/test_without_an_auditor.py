"""What the wrapper does by itself, where that takes one of its waiting times."""

import contextlib
import json
import os
import signal
from pathlib import Path

from cli.harness import GRADAUDIT, TWO_RANKS, auditor, background, gradaudit, python, query
from cli.mishaps import embedded_auditor
from cli.stand_in import SUMMARY

ATTACH = "from cli.reporting_job import *\n"


def reported(path: Path) -> list[dict]:
    return json.loads(path.read_text())


def test_an_error_is_printed_while_the_job_runs_with_a_hung_disk_and_a_paused_auditor(tmp_path):
    code = ATTACH + (
        "import threading, gradaudit.report.spool as spool\n"
        "spool.write_atomically = lambda *_: threading.Event().wait()\n"
        "reporter = attach(0, 1); pause()\n"
        "train(reporter, faulty=True, dies_at=None); pause()"
    )
    with background(tmp_path, [GRADAUDIT, "exec", "--", *python(code)]) as wrapper:
        embedded_auditor(wrapper).suspend()
        wrapper.process.stdin.write(b"\n")
        wrapper.process.stdin.flush()
        wrapper.wait_for(SUMMARY)
        assert wrapper.finish() == 0
    assert len(query(tmp_path, "incidents")) == 1


def test_a_store_that_is_cut_during_the_job_loses_no_finding(tmp_path):
    code = ATTACH + "r = attach(0, 1); r.publish(fault(r)); pause(); r.close()"
    with background(tmp_path, [GRADAUDIT, "exec", "--", *python(code)]) as wrapper:
        wrapper.wait_for(SUMMARY)
        embedded_auditor(wrapper).kill()
        for path in tmp_path.glob(".gradaudit/store/*.db*"):
            os.truncate(path, 0)
        assert wrapper.finish() == 0
    assert [(run["errors"], run["complete"]) for run in query(tmp_path, "runs")] == [(1, True)]


def test_a_rank_that_outlasts_its_launcher_may_still_confirm(tmp_path):
    code = ATTACH + (
        "launcher_ended, held = os.pipe(); attached, told = os.pipe()\n"
        "if os.fork() == 0:\n"
        "    os.close(held); r = attach(1); r.wait_until_spooled(); os.write(told, b'x')\n"
        "    os.read(launcher_ended, 1); r.close(); os._exit(0)\n"
        "os.read(attached, 1); attach(0).close()"
    )
    assert "no errors or warnings" in gradaudit(tmp_path, "exec", "--", *python(code)).stderr


def test_a_job_that_is_told_to_end_does_not_wait_out_a_page_that_hangs(tmp_path):
    code = ATTACH + "r = attach(0, 1); r.publish(fault(r)); pause()"
    command = [GRADAUDIT, "exec", "--on-incident", "echo paging; sleep 600", "--", *python(code)]
    with background(tmp_path, command) as wrapper:
        wrapper.wait_for("paging")
        wrapper.process.terminate()
        wrapper.wait_for("waiting up to 3 s for --on-incident")
        assert wrapper.finish() == -signal.SIGTERM
        assert "may not have paged" in wrapper.stderr


def two_nodes(tmp_path, flags_of) -> list[list[dict]]:
    with contextlib.ExitStack() as stack:
        nodes = []
        for number in range(2):
            job = python(ATTACH + f"r = attach({number}, node_only=True); pause(); r.close()")
            flags = ("--run-id", "shared", "--report", f"{number}.json", *flags_of(number))
            nodes.append(
                stack.enter_context(background(tmp_path, [GRADAUDIT, "exec", *flags, "--", *job]))
            )
        for node in nodes:
            node.wait_for("attached to run")
        for node in nodes:
            node.process.stdin.write(b"\n")
            node.process.stdin.flush()
        assert [node.finish() for node in nodes] == [0, 0]
    return [reported(tmp_path / f"{number}.json") for number in range(2)]


def test_nodes_are_clear_through_a_shared_folder_or_auditor(tmp_path):
    assert two_nodes(tmp_path, lambda _: ()) == [[], []]
    with auditor(tmp_path) as (address, _):
        assert two_nodes(tmp_path, lambda _: ("--auditor", address)) == [[], []]


def test_a_node_that_cannot_see_the_other_says_so(tmp_path):
    reports = two_nodes(tmp_path, lambda number: ("--dir", f"node-{number}"))
    unknown = [
        [(each["reason"], each["ranks"]) for each in entry["unknown"]] for (entry,) in reports
    ]
    assert unknown == [[("other_nodes", [1])], [("other_nodes", [0])]]


def test_a_diagnosis_outlasts_a_peers_crash_in_a_rank_with_loader_workers(tmp_path):
    script = Path(__file__).with_name("crashing_peer_job.py")
    gradaudit(tmp_path, "run", "--report", "report.json", *TWO_RANKS, script)
    (incident,) = (
        each for each in reported(tmp_path / "report.json") if each["kind"] == "nonfinite"
    )
    assert (incident["origin_ranks"], incident["cause"]["op"]) == ([1], "SqrtBackward0")


def test_fork_support_is_off_before_grpc_reads_the_setting(tmp_path):
    code = """
        import socket, torch, gradaudit
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        (refusing := socket.socket()).bind(("127.0.0.1", 0))
        gradaudit.attach(model, auditor="%s:%d" % refusing.getsockname())
        model(torch.ones(1)).backward()
        from grpc._cython import cygrpc
        print(cygrpc.is_fork_support_enabled())
    """
    with background(tmp_path, python(code), GRPC_ENABLE_FORK_SUPPORT="1") as job:
        assert (job.finish(), job.stdout) == (0, "False\n")
