"""What the wrapper tells the user, and how it copes when its auditor or its folder fails."""

import json
import os
import socket
import sys

import psutil
import pytest

from cli.harness import GRADAUDIT, auditor, background, gradaudit, python, query, wait_until
from cli.receiver import receiver
from cli.stand_in import SUMMARY
from gradaudit.report.spool import spooled_files
from gradaudit_protos.connect import auditor_for

PAGE = ("--on-incident", "cat >> pages.jsonl; echo paged")


def wrapped(code: str, *flags: object) -> list[object]:
    job = python("from cli.stand_in import *\n" + code)
    return ["exec", "--report", "report.json", *flags, "--", *job]


def reported(folder) -> list[dict]:
    return json.loads((folder / "report.json").read_text())


def reported_steps(folder) -> list[int]:
    return sorted(found["step"] for found in reported(folder))


def paged_steps(folder) -> list[int]:
    pages = folder / "pages.jsonl"
    lines = pages.read_text().splitlines() if pages.exists() else []
    return sorted(json.loads(line)["step"] for line in lines)


def embedded_auditor(wrapper) -> psutil.Process:
    (server,) = (process for process in wrapper.descendants() if "serve" in process.cmdline())
    return server


def test_an_incident_is_printed_and_paged_once_while_the_job_runs(tmp_path):
    code = (
        "rank = StandIn()\n"
        "rank.send(1, kind='scaler_overflow', severity='info', summary='routine', count=4)\n"
        "rank.send(3); pause()"
    )
    with background(tmp_path, [GRADAUDIT, *wrapped(code, "--name", "tv", *PAGE)]) as wrapper:
        wrapper.wait_for("paged")
        assert "routine" not in wrapper.stderr
        assert wrapper.finish() == 0
        assert wrapper.stdout == "paused\n"
        assert wrapper.stderr.count(SUMMARY) == 1
        assert "1 process attached to run tv" in wrapper.stderr
        assert "train.py:15: return spread.sqrt()" in wrapper.stderr
        assert "1 process audited: 1 error;" in wrapper.stderr
        assert "info: scaler_overflow in 4 steps: routine" in wrapper.stderr
    assert (reported_steps(tmp_path), paged_steps(tmp_path)) == ([1, 3], [3])
    assert [(run["name"], run["state"]) for run in query(tmp_path, "runs")] == [("tv", "finished")]


def test_the_spool_of_a_dead_rank_is_delivered_while_the_job_goes_on(tmp_path):
    code = (
        "if os.fork() == 0:\n"
        "    StandIn(1, world_size=2).spool(3, held=True); os._exit(1)\n"
        "StandIn(0, world_size=2).spool(9, held=True); pause()"
    )
    with background(tmp_path, [GRADAUDIT, *wrapped(code)]) as wrapper:
        wrapper.wait_for("at step 3 on rank 1")
        assert len(spooled_files(tmp_path / ".gradaudit")) == 1
        wrapper.finish()
    assert reported_steps(tmp_path) == [3, 9]
    assert spooled_files(tmp_path / ".gradaudit") == []


def test_a_killed_embedded_auditor_comes_back_and_a_frozen_one_loses_nothing(tmp_path):
    code = (
        "rank = StandIn(); rank.send(3); old = rank.launch.address_file.stat().st_mtime_ns\n"
        "pause()\n"
        "def renewed():\n"
        "    try: return rank.launch.address_file.stat().st_mtime_ns != old\n"
        "    except FileNotFoundError: return False\n"
        "while not renewed(): time.sleep(0.02)\n"
        "rank.send(6); print('sent again'); pause(); rank.spool(9)"
    )
    with background(tmp_path, [GRADAUDIT, *wrapped(code)]) as wrapper:
        wrapper.wait_for("paused")
        embedded_auditor(wrapper).kill()
        wrapper.process.stdin.write(b"\n")
        wrapper.process.stdin.flush()
        wrapper.wait_for("sent again")
        frozen = embedded_auditor(wrapper)
        frozen.suspend()
        assert wrapper.finish() == 0
        assert not frozen.is_running()
    assert reported_steps(tmp_path) == [3, 6, 9]
    assert len(query(tmp_path, "incidents")) == 3


def test_a_frozen_auditor_leaves_a_full_report_and_a_spool_to_deliver_later(tmp_path):
    with auditor(tmp_path) as (address, server):
        code = "rank = StandIn(); rank.send(3); pause(); rank.spool(9); sys.exit(5)"
        command = [GRADAUDIT, *wrapped(code, "--auditor", address, *PAGE)]
        with background(tmp_path, command) as wrapper:
            wrapper.wait_for(SUMMARY)
            psutil.Process(server.process.pid).suspend()
            assert wrapper.finish() == 5
            assert "1 finding left in the spool" in wrapper.stderr
        assert reported_steps(tmp_path) == paged_steps(tmp_path) == [3, 9]
        psutil.Process(server.process.pid).resume()
        assert gradaudit(tmp_path, "deliver", "--auditor", address).returncode == 0
        stored = query(tmp_path, "incidents", "--auditor", address)
    report = json.loads((tmp_path / "report.json").read_text())
    assert sorted(found["id"] for found in stored) == sorted(found["id"] for found in report)


def test_with_no_auditor_to_ask_the_run_does_not_look_healthy(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        result = gradaudit(tmp_path, *wrapped("StandIn(agent_errors=2)", "--auditor", address))
    assert result.returncode == 0
    assert f"cannot reach the auditor at {address}" in result.stderr
    assert "outcome unknown" in result.stderr
    assert "2 internal errors" in result.stderr


def test_two_nodes_page_once_and_use_the_auditor_of_the_adopted_run(tmp_path):
    tokens = {"GRADAUDIT_TOKEN": "report", "GRADAUDIT_READ_TOKEN": "read"}
    with auditor(tmp_path, **tokens) as (address, _), socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        addresses = f"{address},127.0.0.1:{refusing.getsockname()[1]}"
        run_id = next(name for name in "abcdefgh" if auditor_for(addresses, name) == address)

        def node(rank: int, action: str) -> list[object]:
            code = f"rank = StandIn({rank}, world_size=2, run_id={run_id!r}); {action}; pause()"
            return [GRADAUDIT, *wrapped(code, "--auditor", addresses, *PAGE)]

        with (
            background(tmp_path, node(0, "pass"), **tokens) as first,
            background(tmp_path, node(1, "rank.send()"), **tokens) as second,
        ):
            for wrapper in (first, second):
                wrapper.wait_for("at step 3 on rank 1")
            assert (first.finish(), second.finish()) == (0, 0)
    assert paged_steps(tmp_path) == [3]


def test_a_job_that_may_only_report_follows_its_own_run_and_posts_to_a_webhook(tmp_path):
    tokens = {"GRADAUDIT_TOKEN": "report", "GRADAUDIT_READ_TOKEN": "read"}
    with auditor(tmp_path, **tokens) as (address, _), receiver() as (url, posts):
        flags = ("--auditor", address, "--webhook", url, "--ui-url", "https://pages.invalid/a")
        code = "r = StandIn(); r.send(); r.send(9, severity='warning', kind='stale_gradient')"
        job = [GRADAUDIT, *wrapped(f"{code}; pause()", *flags)]
        with background(tmp_path, job, GRADAUDIT_TOKEN="report") as wrapper:
            wait_until(lambda: posts, "the post")
            assert wrapper.finish() == 0
    assert "1 error and 1 warning; see" in wrapper.stderr
    assert "unknown" not in wrapper.stderr
    ((_, post),) = posts
    assert post["url"] == f"https://pages.invalid/a/incidents/{reported(tmp_path)[0]['id']}"
    assert SUMMARY in post["text"]


def test_jobs_at_once_in_one_folder_write_their_own_files_and_queries_merge_them(tmp_path):
    def node(rank: int) -> list[object]:
        code = f"StandIn({rank}, world_size=2, node_only=True).send({3 + 4 * rank}); pause()"
        return [GRADAUDIT, *wrapped(code, "--run-id", "shared", "--name", "tv")]

    with background(tmp_path, node(0)) as first, background(tmp_path, node(1)) as second:
        for wrapper in (first, second):
            wrapper.wait_for("paused")
        assert (first.finish(), second.finish()) == (0, 0)
        assert "on this node (rank 1 of 2)" in second.stderr
        assert "cannot see other nodes" in second.stderr
    assert len(list(tmp_path.glob(".gradaudit/store/*.db"))) == 2
    assert [run["ranks"] for run in query(tmp_path, "runs")] == [2]
    assert sorted(found["origin_ranks"] for found in query(tmp_path, "incidents")) == [[0], [1]]


def test_a_job_requeued_on_another_node_pages_only_for_what_is_new(tmp_path):
    slurm = {"SLURM_JOB_ID": "41", "SLURM_JOB_NAME": "tv"}
    gradaudit(tmp_path, *wrapped("StandIn().spool(3)", *PAGE), **slurm)
    (first,) = query(tmp_path, "incidents")
    (file,) = tmp_path.glob(".gradaudit/store/*.db")
    file.rename(file.with_name("another-node.1.db"))
    code = (
        "rank = StandIn(attempt_id='second', attempt_started=1_800_000_100)\n"
        "rank.spool(3, evidence={'action': 'skip'})\n"
        "rank.spool(6, global_step=26, evidence={'weights_poisoned': True})"
    )
    said = gradaudit(tmp_path, *wrapped(code, *PAGE), **slurm).stderr
    assert (reported_steps(tmp_path), paged_steps(tmp_path)) == ([3, 6], [3, 6])
    assert f"attempt 2 repeats incident {first['id']} of attempt 1" in said
    assert (
        "2 errors, 1 of them as in an earlier attempt; 1 step skipped;"
        " the weights are poisoned since global step 26; see"
    ) in said
    assert [(run["name"], run["attempts"]) for run in query(tmp_path, "runs")] == [("tv-41", 2)]


def test_stop_exits_86_and_ends_a_launcher_that_would_go_on(tmp_path):
    code = (
        "if os.fork() == 0:\n"
        "    rank = StandIn(); rank.spool(); rank.launch.mark('stopped'); os._exit(86)\n"
        "time.sleep(600)"
    )
    assert gradaudit(tmp_path, *wrapped(code, "--on-nonfinite", "stop")).returncode == 86
    assert reported_steps(tmp_path) == [3]
    assert [run["state"] for run in query(tmp_path, "runs")] == ["stopped"]


def test_a_folder_that_cannot_be_written_costs_only_the_record(tmp_path):
    (tmp_path / "file").touch()
    result = gradaudit(tmp_path, *wrapped("StandIn().send()", "--dir", "file/below"))
    assert result.returncode == 0
    assert "cannot write to" in result.stderr
    assert reported_steps(tmp_path) == [3]


def test_a_damaged_store_and_a_busy_metrics_port_cost_only_themselves(tmp_path):
    store = tmp_path / ".gradaudit" / "store"
    store.mkdir(parents=True)
    damaged = store / f"{socket.gethostname()}.1.db"
    damaged.write_bytes(b"not a database" * 100)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        metrics = f"127.0.0.1:{busy.getsockname()[1]}"
        result = gradaudit(tmp_path, *wrapped("StandIn().send()", "--metrics", metrics))
    assert result.returncode == 0
    assert damaged.name in result.stderr
    assert reported_steps(tmp_path) == [3]
    assert damaged.read_bytes() == b"not a database" * 100


def test_a_report_that_cannot_be_written_keeps_the_jobs_status(tmp_path):
    (tmp_path / "file").touch()
    result = gradaudit(tmp_path, "exec", "--report", "file/report.json", "--", "true")
    assert result.returncode == 0
    assert "cannot write the report" in result.stderr


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ([sys.executable, "-I", "-c", "pass"], "no Python process loaded the agent"),
        (python("pass"), "no Python process of the job imported torch"),
        (
            python("from gradaudit.run_dir.launch import Launch; Launch.from_env().mark('torch')"),
            "but nothing trained",
        ),
        (
            python(
                "from gradaudit.run_dir.launch import Launch; Launch.from_env().decline('too old')"
            ),
            "not audited: too old",
        ),
    ],
)
def test_a_run_with_no_rank_says_why(tmp_path, job, reason):
    result = gradaudit(tmp_path, "exec", "--", *job)
    assert "no rank attached, so nothing was audited" in result.stderr
    assert reason in result.stderr
    assert query(tmp_path, "runs") == []


def test_the_embedded_auditor_refuses_those_who_lack_its_token(tmp_path):
    code = "rank = StandIn(); rank.send(); print(rank.launch.address_file.read_text()); pause()"
    with background(tmp_path, [GRADAUDIT, *wrapped(code)]) as wrapper:
        address = wait_until(lambda: wrapper.stdout.partition("\npaused")[0], "the address")
        result = gradaudit(tmp_path, "incidents", "--auditor", address.strip())
        listening = embedded_auditor(wrapper).net_connections()
        wrapper.finish()
    assert result.returncode == 1
    assert "token" in result.stderr
    assert len({link.laddr.port for link in listening if link.status == "LISTEN"}) == 1


def test_a_broken_wrapper_lets_the_job_finish(tmp_path):
    (tmp_path / "grpc.py").write_text("raise ImportError('built for another Python')")
    job = python("print(input()); raise SystemExit(7)")
    with background(tmp_path, [GRADAUDIT, "exec", "--", *job], PYTHONPATH=str(tmp_path)) as wrapper:
        wrapper.wait_for("built for another Python; the job is left to finish")
        wrapper.process.stdin.write(b"trained\n")
        assert (wrapper.finish(), wrapper.stdout) == (7, "trained\n")


def test_without_a_temporary_folder_the_plain_job_runs(tmp_path):
    code = "import tempfile, gradaudit_cli.main as m; tempfile.tempdir = 'absent'; m.main()"
    with background(tmp_path, [*python(code), *wrapped("sys.exit(7)")]) as wrapper:
        assert wrapper.finish() == 7
        assert "nothing is audited" in wrapper.stderr


def test_a_launcher_that_cannot_start_leaves_no_stale_report(tmp_path):
    (tmp_path / "report.json").write_text('[{"step": 3}]')
    assert gradaudit(tmp_path, "exec", "--report", "report.json", "--", "absent").returncode == 127
    assert [each["kind"] for each in reported(tmp_path)] == ["outcome_unknown"]


def test_a_report_goes_down_a_pipe_only_if_somebody_reads_it(tmp_path):
    os.mkfifo(tmp_path / "report.json")
    assert "cannot write the report" in gradaudit(tmp_path, *wrapped("")).stderr
    with open(os.open(tmp_path / "report.json", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        gradaudit(tmp_path, *wrapped(""))
        assert [each["kind"] for each in json.load(pipe)] == ["outcome_unknown"]


def test_a_run_with_a_damaged_finding_does_not_look_healthy(tmp_path):
    code = "StandIn().spool(); next(Options().dir.glob('spool/*/*')).write_text('torn')"
    assert "outcome unknown" in gradaudit(tmp_path, *wrapped(code)).stderr
