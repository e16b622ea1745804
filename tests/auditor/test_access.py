"""TLS, tokens, limits, and refusals at start."""

import dataclasses
import shutil
import ssl
import threading
import urllib.error
import urllib.request

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from auditor.certificates import self_signed
from auditor.harness import Client, wait_for
from auditor.reports import Job, origin, progress
from gradaudit_auditor.access import Access, Endpoint
from gradaudit_auditor.config import Limits, ServerConfig
from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.queries import open_auditor
from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1.ingest_pb2 import Batch, Model

TOKENS = {"report_token": "report-secret", "read_token": "read-secret"}


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    if shutil.which("openssl") is None:
        pytest.skip("openssl is not installed")
    cert, key = self_signed(tmp_path_factory.mktemp("tls"))
    return {"tls_cert": cert, "tls_key": key}


def refusal(call):
    with pytest.raises(grpc.RpcError) as error:
        call()
    return error.value.code().name, error.value.details()


def test_tokens_separate_reporting_from_reading_over_tls(start, sqlite, tls, caplog):
    def holding(token):
        return Credentials(token=token, tls_ca=tls["tls_cert"])

    reporter = start(sqlite, holding("report-secret"), **tls, **TOKENS)
    batch = Job().batch(0, origin(3))
    reporter.stream(batch).ack()
    with pytest.raises(AuditorError, match="not for reading"):
        reporter.incidents()
    for token, code in (
        ("read-secret", "PERMISSION_DENIED"),
        ("guess", "UNAUTHENTICATED"),
        ("", "UNAUTHENTICATED"),
    ):
        client = Client(reporter.addresses, holding(token))
        for call in (client.stream(batch).ack, lambda: client.deliver(batch), client.end):  # noqa: B023
            assert refusal(call)[0] == code
        if token == "read-secret":
            assert len(client.incidents()) == 1
        else:
            with pytest.raises(AuditorError, match="GRADAUDIT_READ_TOKEN"):
                client.queries.hosts()
        client.close()
    with pytest.raises(AuditorError, match="GRADAUDIT_TLS_CA"):
        open_auditor(reporter.addresses.listen, Credentials(token="read-secret")).runs()
    assert reporter.metric("reports_refused_total", reason="token") == 9
    assert "secret" not in caplog.text + reporter.scrape() + repr(ServerConfig(db="", **TOKENS))


def test_one_token_does_not_leave_reading_open(start, sqlite):
    with pytest.raises(AuditorError, match="needs a token"):
        start(sqlite, report_token="report-secret").incidents()


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", ":0", "192.0.2.1:0"])
def test_off_loopback_needs_tls_and_both_tokens_or_the_flag(tls, address):
    def check(**config):
        Access(ServerConfig(db="", **config)).check_exposure(Endpoint.parse(address))

    for config in ({}, tls, TOKENS, {**tls, "report_token": "one"}):
        with pytest.raises(AuditorError, match="--insecure"):
            check(**config)
    check(**tls, **TOKENS)
    check(insecure=True)


@pytest.fixture
def exposed(monkeypatch):
    """Loopback counts as the network, so that no test listens beyond it."""
    parse = Endpoint.parse
    monkeypatch.setattr(
        Endpoint, "parse", lambda address: dataclasses.replace(parse(address), loopback=False)
    )


def test_an_exposed_auditor_guards_its_metrics_too(start, sqlite, tls, exposed):
    with pytest.raises(AuditorError, match="--insecure"):
        start(sqlite)
    url = f"https://{start(sqlite, **tls, **TOKENS).addresses.metrics}/metrics"
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=tls["tls_cert"])),
    )

    def scrape(token):
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
        with opener.open(request, timeout=30) as answer:
            return answer.read()

    assert b"gradaudit_store_up 1" in scrape("read-secret")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        scrape("report-secret")


def test_what_keeps_it_from_starting_is_named(start, sqlite, tls):
    taken = start(sqlite).addresses
    for config, message in (
        ({"listen": taken.listen}, "address already in use"),
        ({"metrics": taken.metrics}, "address already in use"),
        ({"listen": "7070"}, "HOST:PORT"),
        ({"tls_cert": tls["tls_cert"]}, "both a certificate and its key"),
        ({**tls, "tls_key": tls["tls_cert"]}, "not a PEM"),
        ({**tls, "tls_key": sqlite + ".key"}, "cannot read"),
        ({"report_token": "same", "read_token": "same"}, "must differ"),
    ):
        with pytest.raises(AuditorError, match=message):
            start(sqlite, **config)


def test_a_reader_tries_each_address_and_names_one_that_is_down(start, sqlite):
    gone, live = start(sqlite), start(sqlite)
    gone.close()
    with pytest.raises(AuditorError, match=f"{gone.addresses.listen}: connection refused"):
        gone.incidents()
    both = f"{gone.addresses.listen},{live.addresses.listen}"
    assert open_auditor(both, Credentials()).runs() == []


def test_reflection_lists_the_services(start, sqlite):
    services = ProtoReflectionDescriptorDatabase(start(sqlite).channel).get_services()
    assert {"gradaudit.v1.Ingest", "gradaudit.v1.Query", "grpc.health.v1.Health"} <= set(services)


def test_each_limit_gives_a_clear_refusal(start, sqlite):
    limits = Limits(
        message_bytes=50_000,
        ranks=3,
        runs=1,
        attempts_per_run=2,
        models_per_attempt=2,
        finding_bytes=5000,
    )
    auditor, job = start(sqlite, limits=limits), Job()

    def refused(batch, words):
        code, details = refusal(auditor.stream(batch).ack)
        assert code == "RESOURCE_EXHAUSTED"
        assert words in details

    auditor.stream(job.batch(0, origin(3))).ack()
    refused(job.batch(1, origin(3, summary="x" * 60_000)), "larger than max")
    refused(job.batch(1, origin(3, summary="x" * 6000)), "5000 bytes of findings")
    refused(Job(4).batch(0), "a world of 4")
    refused(Job(run_id="other").batch(0), "at most 1 runs")
    crowded = job.batch(1)
    crowded.models.extend([Model(key="b"), Model(key="c")])
    refused(crowded, "2 models")
    auditor.deliver(Job(attempt_id="second").batch(0))
    refused(Job(attempt_id="third").batch(0), "2 attempts")
    for rank in (1, 2):
        auditor.stream(job.batch(rank, origin(3))).ack()
    refused(job.batch(2), "at most 3 ranks")
    assert refusal(lambda: auditor.deliver(Batch()))[0] == "INVALID_ARGUMENT"
    malformed = Job(run_id="malformed").batch(0, origin(3, id=""))
    assert refusal(lambda: auditor.deliver(malformed))[0] == "INVALID_ARGUMENT"
    auditor.end()
    assert [run["id"] for run in auditor.queries.runs()] == ["run"]


def test_a_flooding_run_is_refused_and_its_neighbour_is_served(start, sqlite):
    auditor = start(sqlite, limits=Limits(rate_per_run=10, rate_per_rank=1, burst_seconds=2))
    flooder, done = Job(run_id="flood"), threading.Event()
    refusals = []

    def flood():
        while not done.is_set():
            stream = auditor.stream(flooder.batch(0))
            for number in range(200):
                stream.send(flooder.batch(0, progress([number])))
            refusals.append(refusal(stream.ack))

    thread = threading.Thread(target=flood)
    thread.start()
    try:
        wait_for(lambda: refusals)
        for round in range(5):
            auditor.stream(Job().batch(0, origin(10 * round, line=round))).ack()
    finally:
        done.set()
        thread.join()
    assert refusals[0] == ("RESOURCE_EXHAUSTED", "this run may send 11 batches a second")
    assert len(auditor.incidents(run_id="run")) == 5
