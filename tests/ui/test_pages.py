"""What the pages say of stores that are empty, away, old or large."""

import contextlib
import re
import shutil
import socket

import numpy as np
import pytest

from auditor.harness import ThreadAuditor, wait_for
from auditor.reports import Job, cause, finding, history, origin, progress, received
from cli.harness import ROOT, in_process, query
from gradaudit.report.spool import Spool
from gradaudit_protos.kinds import DECLARED
from gradaudit_protos.v1.ingest_pb2 import NearLimit, Topology
from ui.reading import Reader, unsaid


@pytest.fixture
def auditor(tmp_path):
    db = str(tmp_path / "auditor.db")
    with contextlib.closing(ThreadAuditor(db, ui_url="https://pages.invalid/")) as auditor:
        yield auditor


@pytest.fixture
def read(auditor, tmp_path):
    return Reader(tmp_path, auditor=auditor.addresses.listen)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(ROOT / "tests/released/50f09f3", tmp_path / "released")


def test_a_folder_with_no_store_and_an_empty_store_say_so(read, tmp_path):
    assert "There is no store in" in Reader(tmp_path / "absent")().text
    assert not (tmp_path / "absent").exists()
    for each in (read, Reader(tmp_path, db=str(tmp_path / "auditor.db"))):
        assert "No run is running. All runs newest first No runs." in each().text
        assert "No incidents." in each("incidents").text
        assert "There are no runs" in each("run", 404).text
        assert "7f3a9c21" in each("incidents/7f3a9c21", 404).text


def test_an_auditor_that_is_away_and_a_damaged_store_are_no_all_clear(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        for page in ("", "run", "layer", "incidents", "incidents/7f3a9c21"):
            text = Reader(tmp_path, auditor=address)(page, 503).text
            assert f"Cannot reach the auditor at {address}" in text
    (damaged := tmp_path / "store/node.db").parent.mkdir()
    damaged.write_bytes(b"not a database" * 100)
    assert "The store cannot be read" in Reader(tmp_path, db=str(damaged))("", 503).text
    assert "so its runs are left out" in Reader(tmp_path)().text


@pytest.mark.parametrize("store", ["audit", "two-nodes"])
def test_a_released_store_says_all_that_show_does_and_that_it_has_no_history(released, store):
    before = {path: path.read_bytes() for path in released.rglob("*.db")}
    read, source = Reader(released / store), ("--dir", released / store)
    listed = {*read().values("href"), *read("incidents").values("href")}
    for run in query(released, "runs", *source):
        assert f"./run?run={run['id']}" in listed
        assert "There is no history of this run" in read(f"run?run={run['id']}").text
    for incident in query(released, "incidents", *source):
        assert f"./incidents/{incident['id']}" in listed
        shown = in_process(released, "show", incident["id"], "--all", *source).stdout
        assert not unsaid(shown, read(f"incidents/{incident['id']}").text)
    assert {path: path.read_bytes() for path in released.rglob("*.db")} == before


def test_a_host_whose_fault_did_not_recur_is_suspect(released):
    assert "node-17 1 1" in Reader(released / "audit")().text.partition("Suspect hosts")[2]


def test_sick_runs_come_gravest_first_and_a_filter_finds_runs(auditor, read):
    growing = history(np.ones((2, 1)), near_limit=[NearLimit(module="layers.0", dtype="float16")])
    reports = {
        "Sweep-ill": [origin(3)],
        "sweep-odd": [finding("stale_gradient", 3, severity="warning")],
        "sweep[0]": [progress(range(4))],
        "growing": [progress(range(4), layers=growing)],
    }
    for name, items in reports.items():
        auditor.stream(Job(1, name, run_name=name).batch(0, *items))

    def listed(address):
        sick, _, rest = read(address).text.partition("newest first")
        return [sorted((x for x in reports if x in part), key=part.index) for part in (sick, rest)]

    wait_for(lambda: list(map(len, listed(""))) == [3, 4])
    assert listed("")[0][0] == "Sweep-ill"
    assert "layers.0 heads for the limit of float16" in read().text
    assert listed("?name=SWEEP-&only=errors") == [["Sweep-ill", "sweep-odd"], ["Sweep-ill"]]
    assert listed("?name=p[0]") == [[], ["sweep[0]"]]
    assert (
        listed("?name=sweep-[o]dd") == listed("?name=sweep-odd%23sweep-o") == listed("?name=*-odd")
    )
    assert listed("?name=*-odd") == [["sweep-odd"], ["sweep-odd"]]


def test_an_alert_links_to_a_page_with_the_rows_the_ranks_place_and_the_note(
    auditor, read, tmp_path
):
    job, source = Job(4), ("--auditor", auditor.addresses.listen)
    job.model.topology.CopyFrom(Topology(replica=1, stages=[2]))
    fault = origin(3, cause=cause(rows=[17, 4242]), checkpoint={"path": "step-2.pt", "step": 2})
    auditor.stream(job.batch(3, fault)).ack()
    (address,) = re.findall(r'url="https://pages.invalid/(incidents/\w+)"', auditor.scrape())
    assert (
        in_process(tmp_path, "acknowledge", "latest", "--note", "<drained>", *source).returncode
        == 0
    )
    text = read(address).text
    for words in ("dataset[4242]", "rank 3 is replica 1, stage 2", "step-2.pt", ": <drained>"):
        assert words in text
    assert not unsaid(in_process(tmp_path, "show", "latest", "--all", *source).stdout, text)


def test_later_warnings_do_not_hide_an_error(auditor, read):
    job = Job(1)
    warnings = (
        finding("silent_mutation", 9 + n, severity="warning", cause=cause(n)) for n in range(201)
    )
    auditor.stream(job.batch(0, origin(3, summary="the first fault"), *warnings)).ack()
    assert auditor.queries.runs()[0]["warnings"] == 201
    assert all("the first fault" in read(page).text for page in ("", "run"))


def test_one_layer_among_a_thousand_and_one_rank_among_thousands_stand_out(auditor, read):
    norms = np.outer(np.linspace(1, 1.5, 20), np.ones(1000))
    norms[15:, 613] *= 20
    job = Job(4096)
    auditor.stream(job.batch(0, received(19), progress(range(20), layers=history(norms)))).ack()
    auditor.deliver(job.batch(3001, origin(19)))
    wait_for(lambda: auditor.queries.history("run"))
    page = read("run")

    def titles(style):
        return [
            x["title"]
            for x in page.elements
            if style in x.get("class", "").split() and x.get("title")
        ]

    assert [title.partition(":")[0] for title in titles("out")] == ["layers.613"]
    assert "rank 3001: origin of an error" in titles("error")
    assert "node-3001" in page.text
    assert len(page.elements) < 2000


def test_every_link_leads_to_a_page_whatever_numbers_a_job_sends(auditor, read):
    odd = [0, 1, -1, np.nan, np.inf, 3e38, 1e-45]
    norms = np.array([[a, b, a] for a, b in zip(odd, reversed(odd), strict=True)])
    norms = np.hstack([norms, np.zeros((7, 1)), np.full((7, 1), np.nan), np.full((7, 1), 3e38)])
    reduced = {"reduced_norms": odd, "layers": history(norms)}
    fault = origin(
        6, evidence={"norm_history": odd}, onset={"module": "layers.1", "measure": "weight_norm"}
    )
    auditor.stream(Job(2).batch(0, fault, progress(range(7), **reduced))).ack()
    wait_for(lambda: auditor.queries.history("run"))
    own = (link for link in read("run").values("href") if link.startswith("./"))
    links = {link.removeprefix("./").partition("#")[0] for link in own}
    assert sum(link.startswith("layer?") for link in links) == 6
    for link in links:
        assert "nan" not in " ".join(read(link).values("style"))


def test_an_address_that_is_mistyped_gets_the_reason(auditor, read):
    report = progress(range(4), layers=history(np.ones((4, 2))))
    auditor.stream(Job(2).batch(0, origin(3), report)).ack()
    wait_for(lambda: auditor.queries.history("run"))
    for address, status, words in (
        ("run?from=soon", 400, "from must be a whole number"),
        ("run?attempt=2", 404, "has no attempt '2'"),
        ("run?model=other", 404, "has no model 'other'"),
        ("incidents?kind=nan", 400, "kind takes one of nonfinite"),
        ("incidents?kind=Non-Finite", 200, "a nonfinite"),
        ("incidents/?run=trian", 200, "No run matches 'trian'; the nearest: train"),
        ("compare?run=run", 400, "Tick two runs"),
        ("compare?run=run&run=train", 400, "the same run"),
        ("run?from=1.5M&to=1,000,000", 200, "measured in steps 1,000,000 to 1,500,000"),
        ("run?measure=mood", 400, "measure takes one of"),
        ("run?rank=2", 404, "this attempt's last is 1"),
        ("run?run=other", 404, "other"),
        ("layer?module=head", 404, "no history of a layer 'head'"),
        ("?only=some", 400, "only takes one of"),
        ("incidents?page=x", 400, "page"),
        ("incidents/a/b", 404, "no such page"),
    ):
        assert words in read(address, status).text


def test_a_finding_on_its_way_through_the_spool_brings_no_notice_to_deliver(tmp_path):
    job = Job(1)
    with contextlib.closing(ThreadAuditor(str(tmp_path / "store/node.1.db"))) as auditor:
        auditor.stream(job.batch(0, origin(3))).ack()
        Spool(tmp_path, "process").put(job.batch(0, origin(9, line=20)))
        assert "gradaudit deliver" not in Reader(tmp_path)().text
        auditor.end()
        assert "gradaudit deliver" in Reader(tmp_path)().text


def test_every_declared_kind_has_a_page_and_a_filter(auditor, read):
    local = [name for name, kind in DECLARED.items() if not kind.compares_ranks]
    for kind in local:
        auditor.deliver(Job(1, kind).batch(0, finding(kind, 3, cause=cause())))
    for kind in DECLARED:
        links = [x for x in read(f"incidents?kind={kind}").values("href") if "incidents/" in x]
        assert len(links) == (kind in local)
        assert all(f"a {kind}" in read(link.removeprefix("./")).text for link in links)
