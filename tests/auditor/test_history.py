"""What incidents say together: repeats after a restart, skipped steps and poisoned weights."""

import pytest

from auditor.harness import wait_for
from auditor.reports import Job, cause, finding, origin, progress, received, undiagnosed
from auditor.story import Story
from gradaudit_auditor.offline import import_batches
from gradaudit_auditor.queries import open_database, open_files
from gradaudit_protos.v1.ingest_pb2 import Cause, RunEnd

SKIP, POISON = {"action": "skip"}, {"action": "report", "weights_poisoned": True}


def attempt(number: int, run_id: str = "run", **rank) -> Job:
    return Job(2, run_id, attempt_id=f"{9 - number}", attempt_started=number, **rank)


def bad_start(global_step=None, **fields):
    found = Cause(phase="weights", tensor="head.weight")
    return origin(0, cause=found, global_step=global_step, evidence=POISON, time=5000, **fields)


@pytest.fixture(params=["one file", "a file for each batch"])
def stored(request, tmp_path):
    def store(*batches):
        apart = request.param != "one file"
        paths = [tmp_path / f"{number * apart}.db" for number in range(len(batches))]
        for path, batch in zip(paths, batches, strict=True):
            import_batches(path, [batch], RunEnd(run_id=batch.rank.run_id))
        return open_files(sorted(set(paths)))

    return store


@pytest.mark.parametrize(
    ("findings", "skipped", "poisoned_at"),
    [
        ([origin(3, evidence=SKIP), origin(9, count=2, last_round=10, evidence=SKIP)], 3, None),
        ([origin(3, evidence={"action": "stop"})], 0, None),
        ([origin(3, count=11, last_round=13, evidence={"action": "stop"})], 10, None),
        ([origin(3, count=40, last_round=42, evidence=POISON)], 0, 3),
        ([origin(3, evidence={"weights_poisoned": False}), origin(9, evidence=POISON)], 0, 9),
        ([origin(3, evidence=SKIP), origin(3, id="b", model="b", evidence=SKIP)], 1, None),
    ],
)
def test_any_occurrence_may_be_skipped_or_poison_the_weights(findings, skipped, poisoned_at):
    incident = Story(2).send(1, *findings).send(0, received(3)).end().only
    assert incident["skipped_steps"] == skipped
    assert (incident["poisoned"] and incident["poisoned"]["step"]) == poisoned_at


def test_the_same_fault_after_a_restart_is_linked_to_the_first(stored):
    queries = stored(
        attempt(1).batch(1, origin(23)),
        attempt(1).batch(0, received(23)),
        attempt(2).batch(0, origin(3), origin(7, line=99)),
        attempt(3).batch(1, origin(4)),
        attempt(1, "another").batch(1, origin(5)),
    )
    found = {each["step"]: each for each in queries.all_incidents()}
    link = {"incident": found[23]["id"], "attempt_number": 1}
    assert {step: (each["attempt_number"], each["repeat_of"]) for step, each in found.items()} == {
        23: (1, None),
        3: (2, link),
        7: (2, None),
        4: (3, link),
        5: (1, None),
    }
    assert found[23]["repeated_in"] == [2, 3]
    assert queries.incident(found[4]["id"]) == found[4]


@pytest.mark.parametrize(
    ("first", "second", "linked"),
    [
        ((0, origin(3, verdict="not_reproduced")), (1, origin(5, verdict="not_reproduced")), False),
        ((0, origin(3, verdict="not_reproduced")), (0, origin(5, verdict="not_reproduced")), True),
        ((0, undiagnosed(3)), (0, undiagnosed(3)), False),
        ((0, undiagnosed(23, global_step=23)), (0, undiagnosed(3, global_step=23)), True),
        ((0, origin(3)), (0, finding("version_conflict", 3, cause=cause())), False),
    ],
)
def test_a_link_needs_more_than_a_kind(sqlite, first, second, linked):
    batches = [attempt(1).batch(*first), attempt(2).batch(*second)]
    import_batches(sqlite, batches, RunEnd(run_id="run"))
    links = [bool(each["repeat_of"]) for each in open_database(sqlite).all_incidents()]
    assert sorted(links) == [False, linked]


def test_a_run_is_poisoned_only_while_its_latest_attempt_is(stored):
    queries = stored(
        attempt(1, "restarted").batch(0, origin(3, evidence=SKIP), origin(9, evidence=POISON)),
        attempt(2, "restarted").batch(0, origin(3, evidence=SKIP)),
        attempt(1, "rolled back").batch(0, origin(3, evidence=POISON, resolved=True)),
        attempt(1, "poisoned").batch(0, origin(3, global_step=23, evidence=POISON)),
    )
    (incident,) = queries.all_incidents(run_id="poisoned")
    assert {run["id"]: (run["skipped_steps"], run["poisoned"]) for run in queries.runs()} == {
        "restarted": (2, None),
        "rolled back": (0, None),
        "poisoned": (0, {"incident": incident["id"], "step": 3, "global_step": 23}),
    }


def test_a_poisoned_checkpoint_points_to_the_nearest_incidents_that_fit(stored):
    def poisons(run_id, name, global_step, model="Net", **fields):
        job = attempt(1, run_id, run_name=name)
        job.model.class_name = model
        return job.batch(0, origin(global_step, global_step=global_step, evidence=POISON, **fields))

    queries = stored(
        poisons("a", "tv", 23),
        poisons("b", "radio", 30),
        poisons("too late in training", "tv", 70),
        poisons("after the start", "tv", 23, time=6000),
        poisons("another model", "tv", 23, model="Critic"),
        attempt(2, "b", run_name="radio").batch(0, bad_start(40)),
        attempt(1, "same name", run_name="tv").batch(0, bad_start(40)),
        attempt(1, "new name", run_name="new").batch(0, bad_start(40)),
        attempt(1, "too early", run_name="tv").batch(0, bad_start(10)),
    )
    wanted = {"b": ["b"], "same name": ["a"], "new name": ["b", "a"], "too early": []}
    for run_id, poisoners in wanted.items():
        incident = queries.incidents(run_id=run_id).incidents[0]
        assert [each["run_id"] for each in incident["poisoned_by"]] == poisoners


def test_links_and_patterns_are_answered_from_either_database(start, db):
    auditor = start(db)
    auditor.deliver(attempt(1, "it's 100%", run_name="lr:1%").batch(0, origin(3, evidence=POISON)))
    auditor.deliver(attempt(2, "it's 100%", run_name="lr:1%").batch(0, origin(4)))
    auditor.deliver(attempt(1, run_name="next").batch(0, bad_start()))
    repeat, first = auditor.incidents(name_pattern="lr:?%")
    assert repeat["repeat_of"]["incident"] == first["id"]
    assert auditor.incidents(name="next")[0]["poisoned_by"][0]["incident"] == first["id"]
    assert [run["name"] for run in auditor.queries.runs(name_pattern="n*")] == ["next"]
    assert auditor.queries.runs(name_pattern="absent*") == []


def test_metrics_follow_a_run_over_its_restarts_and_the_auditors(start, sqlite):
    def facts(auditor):
        names = ("incidents_total", "repeated_errors", "skipped_steps", "weights_poisoned")
        return [auditor.metric(name) for name in names]

    auditor = start(sqlite)
    auditor.deliver(attempt(1).batch(0, origin(3, evidence=SKIP), origin(9, evidence=POISON)))
    assert facts(auditor) == [1, 0, 1, 1]
    stream = auditor.stream(attempt(2).batch(0, undiagnosed(3), progress(range(3))))
    stream.ack()
    assert facts(auditor) == [2, 1, 1, 0]
    stream.send(attempt(2).batch(0, origin(3, line=99))).ack()
    assert facts(auditor) == [2, 0, 1, 0]
    stream.send(attempt(2).batch(0, origin(7, evidence=SKIP))).ack()
    assert facts(auditor) == [3, 1, 2, 0]
    auditor.close()
    again = start(sqlite)
    assert wait_for(lambda: facts(again) == [3, 1, 2, 0])
