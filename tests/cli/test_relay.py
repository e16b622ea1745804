"""A node's ranks report through their wrapper, on one stream."""

import contextlib
import json
import signal

import psutil
import pytest

from auditor.harness import ProcessAuditor, ThreadAuditor, wait_for
from auditor.reports import Job, idle, origin, progress, undiagnosed, waiter
from cli.harness import GRADAUDIT, background, gradaudit, python
from gradaudit_cli.wrapper.relay.queue import LINGER_SECONDS, ReportQueue
from gradaudit_cli.wrapper.relay.source import Source
from gradaudit_protos.folds import fold, unfold
from gradaudit_protos.v1.ingest_pb2 import Batch, Bundle, Receipt

ATTACH = "from cli.reporting_job import *\n"


class Node:
    """A wrapper's queue with ranks attached, and a clock of the test's own."""

    def __init__(self, job: Job, ranks: range) -> None:
        self.now = 0.0
        self.queue = ReportQueue(lambda: None)
        self.receipts: dict[int, Receipt] = {}
        self.sources = {}
        for rank in ranks:
            note = lambda receipt, rank=rank: self.receipts.update({rank: receipt})  # noqa: E731
            self.sources[rank] = Source(self.queue, note, is_rank=True)
            self.sources[rank].add(Bundle(batches=[job.batch(rank)]), self.now)

    def send(self, rank: int, number: int = 0, may_wait: bool = False, **fields) -> None:
        bundle = Bundle(number=number, batches=[Batch(**fields)], note={"may_wait": may_wait})
        self.sources[rank].add(bundle, self.now)

    def take(self, after: float = LINGER_SECONDS) -> list[Bundle]:
        self.now += after
        return self.queue.take(self.now)


def own_fault(rank: int, **fields):
    evidence = {
        "why": "sqrt(0) " * 50,
        "norm_history": [rank],
        "local_max": 0,
        "capsule": str(rank),
    }
    return origin(3, id=f"of-{rank}", time=1000.0 + rank, evidence=evidence, **fields)


@pytest.fixture
def auditor(tmp_path):
    with contextlib.closing(ThreadAuditor(str(tmp_path / "auditor.db"))) as started:
        yield started


@pytest.fixture
def server(tmp_path):
    """For tests that start jobs, since gRPC can abort a process that serves and forks."""
    with contextlib.closing(ProcessAuditor(str(tmp_path / "auditor.db"))) as started:
        yield started


def test_findings_that_differ_only_by_rank_are_folded_and_nothing_is_lost():
    findings = [(rank, own_fault(rank, line=15 + (rank == 7))) for rank in range(8)]
    folds = fold(findings)
    assert [list(each.senders) for each in folds] == [list(range(7)), [7]]
    assert [pair for each in folds for pair in unfold(each)] == findings
    assert folds[0].ByteSize() < 2 * findings[0][1].ByteSize()


def test_a_folded_storm_gives_the_incident_that_single_findings_give(auditor):
    node = Node(Job(8), range(8))
    for rank in range(8):
        node.send(rank, 1, findings=[own_fault(rank)])
        auditor.deliver(Job(8, "single").batch(rank, own_fault(rank)))
    (bundle,) = node.take(after=0)
    assert len(bundle.folds) == 1
    assert list(auditor.stub.Stream(iter([bundle])))[-1].committed == bundle.number
    (folded,), (single,) = (auditor.incidents(run_id=run) for run in ("run", "single"))
    assert folded["origin_ranks"] == list(range(8))
    assert folded == single | {"id": folded["id"], "run_id": "run"}


def test_news_waits_for_the_nodes_other_ranks_but_not_for_long():
    node = Node(Job(2), range(2))
    node.take()
    node.send(0, progress=[progress([0])])
    assert node.take(after=0) == []
    assert [len(bundle.batches) for bundle in node.take()] == [1]
    node.send(1, 1, may_wait=True, findings=[origin(3)])
    assert node.take(after=1) == []
    for rank in range(2):
        node.send(rank, progress=[progress([1])])
    assert [(len(each.batches), len(each.folds)) for each in node.take(after=0)] == [(2, 1)]


def test_a_new_stream_gets_what_the_last_did_not_commit_and_a_rank_learns_of_each_commit():
    node = Node(Job(2), range(2))
    node.send(0, 5, findings=[origin(3)])
    (first,) = node.take()
    assert node.receipts[0] == Receipt(auditor_away=True)
    node.queue.take_receipt(Receipt(committed=first.number))
    node.send(1, 7, findings=[undiagnosed(9)], agent_errors=2)
    node.take()
    node.queue.lose_stream(node.now)
    node.send(1, 8, findings=[origin(9)])
    assert (node.receipts[0].committed, node.receipts[1]) == (5, Receipt(auditor_away=True))
    (again,) = node.take()
    assert [(each.rank.rank, len(each.models), each.agent_errors) for each in again.batches] == [
        (0, 1, 0),
        (1, 1, 2),
    ]
    assert [pair for each in again.folds for pair in unfold(each)] == [(1, origin(9))]
    node.queue.take_receipt(Receipt(committed=again.number))
    assert node.receipts[1] == Receipt(committed=8)


def test_ranks_keep_their_progress_while_the_stream_does_not_move():
    node = Node(Job(1), range(1))
    node.queue.take_receipt(Receipt())
    while not node.receipts[0].auditor_away:
        node.send(0, progress=[progress([0])])
    assert len(node.take()[0].batches) < 10
    assert not node.receipts[0].auditor_away


def test_a_large_backlog_is_cut_into_bundles_and_the_goodbye_comes_last(auditor):
    node = Node(Job(1), range(1))
    findings = [origin(10 * n, line=n, evidence={"why": str(n) * 600_000}) for n in range(1, 9)]
    node.send(0, 1, findings=findings, goodbye=True, findings_made={"": 8})
    bundles = node.take()
    assert [bool(each.number) for each in bundles] == [False] * 7 + [True]
    assert bundles[-1].batches[-1].goodbye
    list(auditor.stub.Stream(iter(bundles)))
    assert [(run["errors"], run["complete"]) for run in auditor.queries.runs()] == [(8, True)]


def test_one_ranks_bad_finding_costs_its_node_no_other(auditor):
    node = Node(Job(2), range(2))
    node.send(0, 1, findings=[origin(3, id="")])
    node.send(1, 1, findings=[origin(9)])
    with pytest.raises(Exception, match="a finding's id"):
        list(auditor.stub.Stream(iter(node.take())))
    assert [each["origin_ranks"] for each in wait_for(auditor.incidents)] == [[1]]


@pytest.mark.parametrize(
    ("silent", "origins", "words"),
    [
        ("rank", [3], "The host and the wrapper are alive"),
        ("node", [], "node far has gone silent"),
    ],
)
def test_a_silent_node_is_told_from_a_silent_rank(auditor, silent, origins, words):
    near = Node(Job(4, host="near", report_seconds=0.01), range(2))
    far = Node(Job(4, host="far", report_seconds=0.01), range(2, 4))
    streams = {near: auditor.stream(), far: auditor.stream()}

    def pass_on(node: Node) -> None:
        for bundle in node.take():
            streams[node].send_bundle(bundle)

    for node in (near, far):
        for rank in node.sources:
            node.send(rank, progress=[idle(6, 0)])
        pass_on(node)
    wait_for(lambda: auditor.metric("ranks", state="connected") == 4)
    waiting = [(near, 0), (near, 1), *([(far, 2)] if silent == "rank" else [])]

    def incident_shows():
        for node, rank in waiting:
            node.now += 0.1
            node.send(rank, 1, findings=[waiter(6)], progress=[idle(6, 10, in_collective=True)])
            pass_on(node)
        return auditor.incidents()

    (incident,) = wait_for(incident_shows)
    assert incident["origin_ranks"] == origins
    assert words in incident["summary"] + incident["evidence"]["fix"]


def test_a_late_hello_from_a_paused_wrapper_does_not_undo_a_goodbye(auditor):
    job = Job(1, process_id="p")
    auditor.stream(job.batch(0, goodbye=True, findings_made={"p": 0})).finish()
    auditor.stream(job.batch(0, origin(3))).finish()
    assert [run["complete"] for run in auditor.queries.runs()] == [True]


def test_under_a_wrapper_a_rank_loads_no_grpc_and_its_forks_do_not_hide_its_death(tmp_path):
    code = ATTACH + (
        "import threading\n"
        "alive, keep = os.pipe()\n"
        "if os.fork() == 0:\n"
        "    r = attach(0, 1); r.publish(fault(r), hold_seconds=600); r.wait_until_spooled()\n"
        "    print('grpc' in sys.modules, flush=True)\n"
        "    if os.fork() == 0: os.close(keep); os.read(alive, 1)\n"
        "    os._exit(0)\n"
        "pause()"
    )
    with background(tmp_path, [GRADAUDIT, "exec", "--dir", "/dev/null/none", *python(code)]) as job:
        job.wait_for("at step 3")
        assert job.finish() == 0
    assert "False" in job.stdout


def test_a_rank_that_names_an_auditor_of_its_own_reaches_it(tmp_path, server):
    code = ATTACH + (
        f"os.environ['GRADAUDIT_AUDITOR'] = {server.addresses.listen!r}\n"
        "r = attach(0, 1); r.publish(fault(r))\n"
        "while r._outbox.uncommitted(): r.wait_until_stored()\n"
        "r.close()"
    )
    assert "1 error" in gradaudit(tmp_path, "exec", "--", *python(code)).stderr
    assert len(server.incidents()) == 1


@pytest.mark.parametrize(
    "fate",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)],
    ids=["killed", "paused"],
)
def test_the_wrappers_of_a_node_share_a_stream_and_outlast_its_holder(tmp_path, server, fate):
    def task(rank: int) -> list[object]:
        code = (
            ATTACH + f"r = attach({rank}, 3); pause(); train(r, faulty={rank == 2}, dies_at=None)"
        )
        flags = ("--auditor", server.addresses.listen, "--run-id", "shared")
        return [GRADAUDIT, "exec", *flags, "--report", f"{rank}.json", "--", *python(code)]

    def connected(ranks: int) -> None:
        wait_for(lambda: server.metric("ranks", state="connected") == ranks)

    with contextlib.ExitStack() as stack:
        holder = stack.enter_context(background(tmp_path, task(0)))
        connected(1)
        others = [stack.enter_context(background(tmp_path, task(rank))) for rank in (1, 2)]
        connected(3)
        assert server.metric("streams") == 1
        psutil.Process(holder.process.pid).send_signal(fate)
        if fate == signal.SIGKILL:
            wait_for(lambda: server.metric("ranks", state="lost") == 1)
            connected(2)
            assert server.metric("streams") == 1
        else:
            wait_for(lambda: server.metric("streams") == 3)
        assert [each.finish() for each in reversed(others)] == [0, 0]
    (incident,) = json.loads((tmp_path / "2.json").read_text())
    assert (incident["origin_ranks"], incident["unknown"][0]["reason"]) == ([2], "unconfirmed")
