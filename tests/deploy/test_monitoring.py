"""A faulty job, an auditor, Prometheus and Alertmanager: the page arrives and the panels fill."""

import contextlib
import json
import re
import threading
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
import yaml

from auditor.reports import Job, growing_layers, progress
from cli.harness import GRADAUDIT, TWO_RANKS, auditor, background, query, wait_until
from cli.stand_in import batch, identity
from deploy.rig import DEPLOY, adapted, check, program
from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1.ingest_pb2 import Bundle
from gradaudit_protos.v1.ingest_pb2_grpc import IngestStub

REPORTING = Credentials(purpose="report")
JOB = Path(__file__).with_name("faulty_job.py")
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def webhook():
    """Its URL, and the alerts that it has been sent."""
    alerts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            alerts.extend(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"]
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", alerts
        server.shutdown()


def address_of(server) -> str:
    def listening():
        assert server.process.poll() is None, server.stderr
        links = psutil.Process(server.process.pid).net_connections()
        return [link.laddr.port for link in links if link.status == "LISTEN"]

    return f"127.0.0.1:{wait_until(listening, 'a port')[0]}"


@contextlib.contextmanager
def alertmanager(folder: Path, url: str):
    changes = {"https://pager.invalid/gradaudit": url, "group_wait: 10s": "group_wait: 0s"}
    config = adapted(DEPLOY / "alertmanager/alertmanager.yml", folder, changes)
    command = [program("prometheus-alertmanager", "alertmanager"), f"--config.file={config}"]
    command += [f"--storage.path={folder / 'alerts'}", "--cluster.listen-address="]
    with background(folder, [*command, "--web.listen-address=127.0.0.1:0"]) as server:
        yield address_of(server)


@contextlib.contextmanager
def prometheus(folder: Path, target: str, alerts_to: str):
    changes = {
        "15s": "1s",
        "auditor:9470": target,
        "alertmanager:9093": alerts_to,
        "rules.yml": str(DEPLOY / "prometheus/rules.yml"),
    }
    path = adapted(DEPLOY / "prometheus/prometheus.yml", folder, changes)
    config = yaml.safe_load(path.read_text())
    for key in ("scheme", "tls_config", "authorization"):  # Loopback has no TLS.
        del config["scrape_configs"][0][key]
    path.write_text(yaml.safe_dump(config))
    command = [program("prometheus"), f"--config.file={path}", "--web.listen-address=127.0.0.1:0"]
    with background(folder, [*command, f"--storage.tsdb.path={folder / 'samples'}"]) as server:
        server.wait_for("Server is ready")
        yield address_of(server)


def dashboard_queries(run: str) -> list[str]:
    board = json.loads((DEPLOY / "grafana/dashboards/gradaudit.json").read_text())
    targets = [target for panel in board["panels"] for target in panel.get("targets", [])]
    queries = [target["expr"] for target in targets + board["annotations"]["list"]]
    for variable in board["templating"]["list"]:
        if variable["type"] == "query":
            queries.append(re.fullmatch(r"label_values\((.+), \w+\)", variable["query"])[1])
    queries = [expr.replace("$run", run).replace("$auditor", ".+") for expr in queries]
    return [expr.replace("$__rate_interval", "1m") for expr in queries]


def has_data(address: str, expr: str) -> bool:
    url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expr})}"
    with DIRECT.open(url, timeout=30) as answer:
        return any(sample["value"][1] != "NaN" for sample in json.load(answer)["data"]["result"])


def report_a_hardware_fault(address: str) -> None:
    with Credentials().open_channel(address) as channel:
        fault = batch(identity(run_name="elsewhere"), verdict="not_reproduced")
        IngestStub(channel).Deliver(fault, timeout=60, metadata=REPORTING.metadata(address))


@contextlib.contextmanager
def run_with_a_growing_layer(address: str, name: str):
    recent, ended = progress(range(5)), threading.Event()
    recent.layers.CopyFrom(growing_layers(1))

    def bundles():
        yield Bundle(batches=[Job(1, run_name=name).batch(0, recent)])
        ended.wait()

    with Credentials().open_channel(address) as channel:
        call = IngestStub(channel).Stream(bundles(), metadata=REPORTING.metadata(address))
        try:
            yield
        finally:
            ended.set()
            call.cancel()


def test_a_fault_pages_and_every_dashboard_query_has_data(tmp_path, webhook):
    url, alerts = webhook
    with contextlib.ExitStack() as stack:
        alerts_to = stack.enter_context(alertmanager(tmp_path, url))
        address, server = stack.enter_context(auditor(tmp_path, "--metrics", "127.0.0.1:0"))
        target = re.search(r"metrics on http://(\S+)/metrics", server.stderr)[1]
        samples = stack.enter_context(prometheus(tmp_path, target, alerts_to))
        report_a_hardware_fault(address)
        stack.enter_context(run_with_a_growing_layer(address, "growing"))
        command = [GRADAUDIT, "run", "--auditor", address, "--name", "ana's tv", *TWO_RANKS, JOB]
        job = stack.enter_context(background(tmp_path, command, GATES=str(tmp_path), SCALED="1"))
        job.wait_for("waiting for fault")
        (tmp_path / "fault").touch()

        (alert,) = wait_until(
            lambda: [alert for alert in alerts if alert["labels"].get("run") == "ana's tv"],
            "the page",
        )
        assert alert["labels"]["alertname"] == "GradauditNewError"
        typed = f"{alert['annotations']['command']} --json"
        (incident,) = json.loads(check("sh", "-c", typed, GRADAUDIT_AUDITOR=address))
        assert (incident["origin_ranks"], incident["step"]) == ([1], 3)

        queries = dashboard_queries("ana's tv")
        assert len(queries) > 20
        for of_the_job, of_the_other in zip(queries, dashboard_queries("growing"), strict=True):
            expr = of_the_other if "steps_to_limit" in of_the_job else of_the_job
            wait_until(lambda expr=expr: has_data(samples, expr), f"data for {expr}")
        (tmp_path / "exit").touch()
        assert job.finish() == 0
        (run,) = query(tmp_path, "runs", "--auditor", address, "--name", "ana's tv")
        assert run["agent_errors"] == 0
