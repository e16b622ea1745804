"""How an attempt's state follows its ranks and its wrappers."""

from auditor.reports import progress
from auditor.story import Story


def test_a_node_that_leaves_does_not_end_a_run_that_trains_on():
    story = Story().send(0, progress(range(5))).end(exit_status=1)
    story.send(0, progress(range(5, 6))).wait(100).send(0, progress([5]))
    assert story.attempt.summary.outcome() == "failed"
    story.send(0, progress(range(6, 9)))
    assert story.attempt.summary.outcome() == "running"
    assert story.end().attempt.summary.outcome() == "finished"


def test_a_failure_on_any_node_is_the_run_s():
    story = Story().send(0).end(exit_status=1).end(exit_status=0)
    assert story.attempt.summary.outcome() == "failed"


def test_goodbyes_finish_a_run_that_has_no_wrapper():
    story = Story(2).send(0, goodbye=True).send(1)
    assert story.attempt.summary.outcome() == "running"
    assert story.send(1, goodbye=True).attempt.summary.outcome() == "finished"
