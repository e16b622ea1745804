"""A released agent reports to today's auditor, and today's agent to a released auditor."""

import json
from collections import defaultdict

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from prometheus_client.parser import text_string_to_metric_families

from auditor.harness import ThreadAuditor, wait_for
from auditor.reports import Job, origin
from cli.harness import TWO_RANKS, gradaudit, query
from gradaudit_protos.v1.ingest_pb2 import Batch, RunEnd
from released.comparing import losses, recorded
from released.relay import load_requests, relay


@pytest.fixture
def auditor(tmp_path):
    started = ThreadAuditor(str(tmp_path / "auditor.db"))
    yield started
    started.close()


def play(auditor: ThreadAuditor, data: bytes) -> None:
    """Send the recorded requests in their order, and a finding once all before it is taken."""
    streams, sent = {}, 0
    for request in load_requests(data):
        if request.method == "EndRun":
            while streams:
                streams.popitem()[1].finish()
            auditor.stub.EndRun(RunEnd.FromString(request.payload), timeout=30)
            continue
        batch = Batch.FromString(request.payload)
        if batch.findings:
            wait_for(lambda sent=sent: auditor.metric("batches_received_total") == sent)
        sent += 1
        if request.method == "Deliver":
            auditor.deliver(batch)
            continue
        if request.call in streams:
            streams[request.call].send(batch)
        else:
            streams[request.call] = auditor.stream(batch)
        if batch.findings or batch.goodbye:
            acknowledged = streams[request.call].ack().committed
            assert all(acknowledged[each.id] >= each.revision for each in batch.findings)


def series(scrape: str) -> dict[tuple[str, str], dict[frozenset, float]]:
    """Each sample's value, by its name and type and then by its labels."""
    found = defaultdict(dict)
    for family in text_string_to_metric_families(scrape):
        for sample in family.samples:
            found[sample.name, family.type][frozenset(sample.labels.items())] = sample.value
    return found


def test_what_a_released_agent_sent_gives_the_same_incidents_and_metrics(release, auditor):
    play(auditor, (release / "requests.bin").read_bytes())
    then = sorted(recorded(release, "database")["incidents"], key=lambda each: each["id"])
    now = sorted(auditor.incidents(), key=lambda each: each["id"])
    assert losses(then, now, apart_from=("time",)) == []

    scraped = series(auditor.scrape())
    for (name, kind), samples in series((release / "metrics.txt").read_text()).items():
        assert samples.keys() <= scraped[name, kind].keys(), name
        if name in ("gradaudit_incidents_total", "gradaudit_ranks", "gradaudit_step"):
            assert samples.items() <= scraped[name, kind].items(), name


def test_todays_job_and_queries_need_no_more_than_a_released_auditor_knows(release, auditor):
    descriptors = FileDescriptorSet.FromString((release / "descriptors.bin").read_bytes())
    with relay(descriptors, auditor.addresses.listen) as (address, _):
        flags = ("--auditor", address, "--on-nonfinite", "skip", "--report", "report.json")
        result = gradaudit(release, "run", *flags, *TWO_RANKS, "train.py", "nonfinite")
        assert result.returncode == 0, result.stderr
        auditor.deliver(Job(run_name="other").batch(0, origin(3)))
        chosen = ("--auditor", address, "--name", "train-*")
        (run,) = query(release, "runs", *chosen)
        assert [each["run_id"] for each in query(release, "incidents", *chosen)] == [run["id"]]
    (now,) = json.loads((release / "report.json").read_text())
    assert (run["state"], run["ranks"], run["step"], run["agent_errors"]) == ("finished", 2, 14, 0)
    assert (now["origin_ranks"], now["step"], now["global_step"]) == ([1], 3, 1003)
    assert (now["cause"]["op"], now["count"], now["last_step"]) == ("SqrtBackward0", 2, 10)
    assert list(release.glob(".gradaudit/spool/*/*")) == []
