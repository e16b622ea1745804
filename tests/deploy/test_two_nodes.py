"""Two torchrun nodes and an auditor, each in a network namespace of its own."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest

from cli.harness import GRADAUDIT, auditor, background, query, wait_until
from deploy.rig import DEPLOY, adapted, check, hosts, make_secrets, program
from gradaudit.report.spool import spooled_files

JOB = Path(__file__).with_name("faulty_job.py")
AUDITOR = "10.77.0.1"
FIRST_NODE = "10.77.9.1"


@pytest.fixture
def cluster():
    """The auditor's host and two nodes, which train over a cable of their own."""
    with hosts(3) as (center, *nodes):
        center.ip("address", "add", f"{AUDITOR}/32", "dev", "lo")
        for number, node in enumerate(nodes, 1):
            center.connect(node, f"audit{number}", f"10.77.{number}.1", f"10.77.{number}.2")
            node.ip("route", "add", AUDITOR, "via", f"10.77.{number}.1")
        nodes[0].connect(nodes[1], "train", FIRST_NODE, "10.77.9.2")
        yield center, nodes


@contextlib.contextmanager
def launched(folder: Path, nodes, *flags: str, **env: str):
    with contextlib.ExitStack() as stack:
        wrappers = []
        for number, node in enumerate(nodes):
            command = [*node.prefix, GRADAUDIT, "run", "--report", f"node{number}.json", *flags]
            command += ["--on-incident", "cat >> pages.jsonl", "--nnodes", 2, "--node-rank", number]
            command += ["--nproc-per-node", 1, "--master-addr", FIRST_NODE, JOB]
            own = {"GLOO_SOCKET_IFNAME": "train", "GRADAUDIT_HOST": f"node-{number}"}
            wrappers.append(stack.enter_context(background(folder, command, **own, **env)))
        yield wrappers


def blame(incidents):
    return [
        (found["kind"], found["step"], found["origin_ranks"], found["origin_hosts"])
        for found in incidents
    ]


def test_the_origin_is_named_although_its_link_was_cut_during_the_fault(tmp_path, cluster):
    center, nodes = cluster
    secrets = make_secrets(tmp_path, AUDITOR)
    tokens = {
        "GRADAUDIT_TOKEN_FILE": str(secrets / "report-token"),
        "GRADAUDIT_READ_TOKEN_FILE": str(secrets / "read-token"),
    }
    client = {"GRADAUDIT_AUDITOR": f"{AUDITOR}:7070", "GRADAUDIT_TLS_CA": str(secrets / "ca.crt")}
    flags = ["--listen", f"{AUDITOR}:7070", "--metrics", f"{AUDITOR}:9470"]
    flags += ["--tls-cert", secrets / "tls.crt", "--tls-key", secrets / "tls.key"]

    def ask(what: str):
        return json.loads(check(*center.prefix, GRADAUDIT, what, "--json", **client, **tokens))

    with (
        auditor(tmp_path, *flags, prefix=center.prefix, **tokens),
        scraper(tmp_path, center, secrets) as scraped,
        launched(tmp_path, nodes, GATES=str(tmp_path), **client, **tokens) as wrappers,
    ):
        for wrapper in wrappers:
            wrapper.wait_for("waiting for fault")
        wait_until(lambda: [run["ranks"] for run in ask("runs")] == [2], "both ranks")
        center.ip("link", "set", "audit2", "down")
        (tmp_path / "fault").touch()
        wrappers[1].wait_for("waiting for exit")
        wait_until(lambda: spooled_files(tmp_path / ".gradaudit"), "the spool")
        assert not any(found["origin_ranks"] for found in ask("incidents"))

        center.ip("link", "set", "audit2", "up")
        wanted = [("nonfinite", 3, [1], ["node-1"])]
        wait_until(lambda: blame(ask("incidents")) == wanted, "the origin's finding")
        (tmp_path / "exit").touch()
        assert [wrapper.finish() for wrapper in wrappers] == [0, 0]
        (run,) = ask("runs")
        assert (run["state"], run["ranks"], run["agent_errors"]) == ("finished", 2, 0)
        wait_until(lambda: "=> 1 " in scraped("sum(gradaudit_incidents_total)"), "a scrape")

    for number in (0, 1):
        assert blame(json.loads((tmp_path / f"node{number}.json").read_text())) == wanted
    assert len((tmp_path / "pages.jsonl").read_text().splitlines()) == 1
    assert spooled_files(tmp_path / ".gradaudit") == []


@contextlib.contextmanager
def scraper(folder: Path, host, secrets: Path):
    """Prometheus with the shipped TLS and token settings. Yields a way to query it."""
    changes = {
        "15s": "1s",
        "/run/secrets": str(secrets),
        "auditor:9470": f"{AUDITOR}:9470",
        "alertmanager:9093": "127.0.0.1:9093",
    }
    config = adapted(DEPLOY / "prometheus/prometheus.yml", folder, changes)
    command = [*host.prefix, program("prometheus"), f"--config.file={config}"]
    command += [f"--storage.tsdb.path={folder / 'samples'}", "--web.listen-address=127.0.0.1:9090"]
    ask = [*host.prefix, program("promtool"), "query", "instant", "http://127.0.0.1:9090"]
    with background(folder, command):
        yield lambda expr: subprocess.run([*ask, expr], capture_output=True, text=True).stdout


@pytest.mark.slow
def test_without_an_auditor_each_node_audits_its_own_and_queries_merge_them(tmp_path, cluster):
    with launched(tmp_path, cluster[1], "--on-nonfinite", "stop") as wrappers:
        assert [wrapper.finish() for wrapper in wrappers] == [86, 86]
        for wrapper in wrappers:
            assert "cannot see other nodes" in wrapper.stderr
    assert len(list(tmp_path.glob(".gradaudit/store/*.db"))) == 2
    assert blame(query(tmp_path, "incidents")) == [("nonfinite", 3, [1], ["node-1"])]
    (run,) = query(tmp_path, "runs")
    assert (run["state"], run["ranks"], run["agent_errors"]) == ("stopped", 2, 0)
