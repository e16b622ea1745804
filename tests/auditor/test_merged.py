"""Nodes that share a directory each write a file, and readers see one run."""

import pytest

from auditor.reports import Job, origin, progress, received
from gradaudit_auditor.offline import import_batches
from gradaudit_auditor.queries import open_database, open_files
from gradaudit_protos.v1.ingest_pb2 import RunEnd


@pytest.fixture
def nodes(tmp_path):
    def write(*per_node):
        paths = [tmp_path / f"node-{number}.db" for number in range(len(per_node))]
        for path, batches in zip(paths, per_node, strict=True):
            import_batches(path, batches, RunEnd(run_id="run"))
        return paths

    return write


def test_one_fault_is_one_incident_with_the_id_that_each_node_gave_it(nodes, tmp_path):
    job = Job(4, node_only=True)
    flaky = origin(3, verdict="not_reproduced")
    paths = nodes(
        [job.batch(0, received(3)), job.batch(1, received(3)), Job(run_id="x").batch(0, origin(1))],
        [job.batch(2, flaky), job.batch(3, received(3))],
    )
    (tmp_path / "starting.db").touch()
    merged = open_files([*paths, tmp_path / "starting.db"])
    [incident] = merged.incidents(run_id="run").incidents
    assert (incident["origin_ranks"], incident["received_ranks"]) == ([2], [0, 1, 3])
    for path in paths:
        assert open_database(path).incidents(run_id="run").incidents[0]["id"] == incident["id"]
    assert merged.incident(incident["id"][:6]) == incident
    [run] = merged.runs(run_id="run")
    assert (run["ranks"], run["state"], run["errors"]) == (4, "finished", 1)
    assert [(host["host"], host["faults"]) for host in merged.hosts()] == [("node-2", 1)]

    first = merged.incidents(limit=1)
    second = merged.incidents(limit=1, page=first.next_page)
    assert [page.incidents[0]["run_id"] for page in (first, second)] == ["run", "x"]
    assert second.next_page is None


@pytest.mark.parametrize(("first", "step"), [(6, 5), (100, None)])
def test_drift_between_nodes_shows_in_the_merged_view(nodes, first, step):
    job = Job(node_only=True)
    odd = dict.fromkeys(range(first, 500), 7)
    paths = nodes(
        *(
            [job.batch(rank, progress(range(500), None, odd if rank == 1 else {}))]
            for rank in range(3)
        )
    )
    assert open_database(paths[1]).incidents().incidents == []
    [incident] = open_files(paths).incidents().incidents
    assert (incident["kind"], incident["origin_ranks"]) == ("replica_drift", [1])
    assert incident["step"] == step
