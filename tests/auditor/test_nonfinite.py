"""Who is blamed for a NaN, and when two episodes are one incident."""

from auditor.reports import cause, finding, origin, received, suspect, undiagnosed
from auditor.story import Story


def test_the_lead_is_the_earliest_origin_and_later_ones_are_not_origins():
    story = Story(4).send(0, origin(5, line=1)).send(3, origin(5, line=3, step=4))
    story.send(2, undiagnosed(5, step=4)).send(1, received(5))
    assert story.blames() == [("nonfinite", 4, [2, 3])]
    assert story.only["cause"]["site"]["line"] == 3
    assert story.only["received_ranks"] == [0, 1]
    assert story.only["diagnosing"]


def test_ten_thousand_poisoned_steps_are_one_incident():
    story = Story(2).send(1, origin(3)).send(0, received(3))
    story.send(1, origin(3, revision=3, count=10_000, last_round=10_002))
    story.send(0, received(10_003)).send(1, received(10_003)).end()
    assert (story.only["count"], story.only["last_step"]) == (10_001, 10_003)
    assert len(story.shown) == 1


def test_a_lone_suspect_is_the_origin_only_once_all_others_have_received():
    story = Story().send(1, suspect(3)).send(0, received(3))
    assert story.incidents == []
    assert story.wait(5).blames() == [("nonfinite", 3, [])]
    assert story.send(2, received(3)).blames() == [("nonfinite", 3, [1])]
    assert len(story.shown) == 1


def test_several_suspects_blame_nobody():
    story = Story().send(0, suspect(3, cause=cause())).send(1, suspect(3)).send(2, received(3))
    assert story.blames() == [("nonfinite", 3, [])]
    assert story.only["cause"]["op"] is None


def test_the_reduction_is_blamed_only_if_every_rank_measured_a_finite_gradient():
    def measured(overflows=False):
        return received(3, evidence={"local_max": 7e4, "share_overflows": overflows})

    story = Story().send(0, measured()).send(1, measured(True)).end()
    assert (story.only["cause"]["phase"], story.only["origin_ranks"]) == (None, [])
    story.send(2, received(3))
    assert story.only["cause"]["phase"] is None
    story = Story().send(0, measured()).send(1, measured(True)).send(2, measured())
    assert (story.only["cause"]["phase"], story.only["origin_ranks"]) == ("reduce", [1])


def test_a_recurrence_never_shows_as_an_incident_of_its_own():
    story = Story().send(0, origin(3)).send(1, origin(3))
    story.send(0, undiagnosed(20)).wait(10).send(1, undiagnosed(20)).send(0, origin(20))
    story.send(1, origin(20))
    story.send(0, origin(40)).wait(1).send(1, origin(40)).end()
    assert [again["step"] for again in story.only["recurrences"]] == [20, 40]
    assert story.only["count"] == 3
    assert len(story.shown) == 1
    assert story.attempt.summary.totals == {"nonfinite/error": 1}


def test_a_second_fault_shows_once_its_diagnosis_differs_or_never_comes():
    story = Story().send(0, origin(3)).send(0, undiagnosed(20))
    assert len(story.incidents) == 1
    assert len(story.send(0, origin(20, line=99)).incidents) == 2
    assert len(story.send(0, undiagnosed(40)).wait(121).incidents) == 3


def test_one_cause_makes_at_most_three_incidents_unless_it_does_not_reproduce():
    for verdict, expected in (("reproduced", 3), ("not_reproduced", 5)):
        story = Story(5)
        for rank in range(5):
            story.send(rank, origin(10 * rank, verdict=verdict))
        assert len(story.incidents) == expected
        assert sum(incident["count"] for incident in story.incidents) == 5


def test_a_nan_carried_into_the_next_input_continues_the_incident():
    story = Story().send(1, origin(3)).send(1, origin(4, cause=cause(phase="input"))).end()
    assert story.only["count"] == 2
    story.send(2, origin(5, cause=cause(phase="input")))
    assert story.blames() == [("nonfinite", 3, [1]), ("nonfinite", 5, [2])]


def test_a_counter_does_not_fall_or_rise_when_a_very_late_report_folds_an_incident():
    story = Story().send(0, origin(20))
    story.send(0, origin(3))
    assert (len(story.incidents), len(story.shown)) == (1, 2)
    assert story.attempt.summary.totals == {"nonfinite/error": 1}


def test_scaler_overflows_are_one_info_incident_that_blames_nobody():
    story = Story()
    for rank, count in enumerate((4, 6, 5)):
        story.send(rank, finding("scaler_overflow", rank, severity="info", count=count))
    incident = story.only
    assert (incident["severity"], incident["count"], incident["origin_ranks"]) == ("info", 6, [])


def test_a_peer_that_meets_the_value_under_a_second_optimizer_adds_no_incident():
    story = Story(2)
    story.job.model.topology.equal_if_shown = True
    story.send(1, origin(3)).send(0, received(3))
    story.job.model.key = "second"
    story.send(0, received(3, model="second", id="same step"))
    story.send(0, received(9, model="second")).end()
    assert story.blames() == [("nonfinite", 3, [1]), ("nonfinite", 9, [])]
