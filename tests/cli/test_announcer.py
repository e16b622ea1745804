"""When an incident is printed, and which node pages."""

from pathlib import Path

import psutil
import pytest

from cli.harness import has_ended, wait_until
from gradaudit_auditor.defaults import complete_incident
from gradaudit_cli.source import Source
from gradaudit_cli.wrapper.announcer import Announcer
from gradaudit_cli.wrapper.attached import Attached
from gradaudit_cli.wrapper.pager import CommandPager


def node(*ranks: int) -> list[Attached]:
    names = {"run_id": "id", "run_name": "tv", "attempt_id": "first", "process_id": "p"}
    return [Attached(rank=rank, world_size=4, pid=1, **names) for rank in ranks]


def incident(**fields):
    return complete_incident(
        {
            "id": "7f3a9c21",
            "attempt": "first",
            "kind": "nonfinite",
            "severity": "error",
            "step": 3,
            "global_step": 3,
            "origin_ranks": [2],
            "origin_hosts": [],
            "received_ranks": [],
            "summary": "a gradient is not finite",
            "diagnosing": False,
            "resolved": False,
        }
        | fields
    )


def announcer(auditor: str = "auditor:7070", page=None) -> Announcer:
    source = Source(dir=Path(".gradaudit"), auditor=auditor)
    return Announcer(diagnosis_seconds=30, source=source, page=page)


def test_it_gives_the_rows_of_the_data_set(capsys):
    announcer().incidents([incident(cause={"rows": [17, 4242]})], node(0), now=0)
    assert "  from dataset[17], dataset[4242]\n" in capsys.readouterr().err


def test_it_waits_for_the_diagnosis(capsys):
    subject = announcer()
    subject.incidents([incident(diagnosing=True)], node(0), now=0)
    subject.incidents([incident(diagnosing=True)], node(0), now=29)
    assert capsys.readouterr().err == ""
    subject.incidents([incident(summary="log of 0")], node(0), now=29.5)
    assert "log of 0" in capsys.readouterr().err
    subject.incidents([incident(summary="log of 0")], node(0), now=60, final=True)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("now", "final"), [(30, False), (1, True)])
def test_it_waits_no_longer_than_the_deadline_or_the_job(capsys, now, final):
    subject = announcer()
    subject.incidents([incident(diagnosing=True)], node(0), now=0)
    subject.incidents([incident(diagnosing=True)], node(0), now=now, final=final)
    assert "a gradient is not finite" in capsys.readouterr().err


def test_a_partial_view_does_not_replace_what_the_auditor_said():
    subject = announcer()
    subject.incidents([incident()], node(0), now=0)
    subject.incidents([incident(origin_ranks=[])], node(0), now=1, final=True, from_spool=True)
    assert [found["origin_ranks"] for found in subject.close()] == [[2]]


@pytest.mark.parametrize(
    ("auditor", "fields", "paging_nodes"),
    [
        ("auditor:7070", {}, [(0, 1)]),
        ("auditor:7070", {"severity": "warning"}, []),
        ("auditor:7070", {"kind": "rank_stall", "received_ranks": [2, 3]}, [(2, 3)]),
        ("", {}, [(2, 3)]),
        ("", {"origin_ranks": []}, [(0, 1)]),
    ],
)
def test_one_node_pages(auditor, fields, paging_nodes):
    def pages(ranks) -> bool:
        paged = []
        announcer(auditor, paged.append).incidents([incident(**fields)], node(*ranks), now=0)
        return bool(paged)

    assert list(filter(pages, [(0, 1), (2, 3)])) == paging_nodes


def test_a_pager_that_hangs_is_ended_with_its_children(tmp_path, capfd):
    pid_file = tmp_path / "pid"
    pager = CommandPager(f"sleep 600 & echo $! > {pid_file}; wait", seconds=1)
    pager.page(incident())
    pager.close()
    assert "--on-incident for 7f3a9c21 was ended after" in capfd.readouterr().err
    pid = int(pid_file.read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)), "the child")


def test_a_pager_that_fails_is_reported(capfd):
    pager = CommandPager("exit 9")
    pager.page(incident())
    pager.close()
    assert "exited with status 9" in capfd.readouterr().err


@pytest.mark.parametrize(("severity", "printed"), [("warning", True), ("info", False)])
def test_a_spike_is_printed_only_once_it_stands(capsys, severity, printed):
    subject, spike = announcer(), {"kind": "gradient_spike", "severity": "warning"}
    for now in (0, 1000):
        subject.incidents([incident(**spike, provisional=True)], node(0), now=now)
    assert capsys.readouterr().err == ""
    subject.incidents([incident(**spike | {"severity": severity})], node(0), now=1001)
    assert ("gradient_spike" in capsys.readouterr().err) == printed


def test_a_provisional_spike_is_printed_when_the_job_ends(capsys):
    spike = incident(kind="gradient_spike", severity="warning", provisional=True)
    announcer().incidents([spike], node(0), now=0, final=True)
    assert "gradient_spike" in capsys.readouterr().err
