"""Jobs that take turns on the same cores, and what their times say."""

import contextlib
import random
import statistics
import time

from job import Job

# As long as the agent's and the wrapper's timers, so that a turn pays for each of them once.
TURN_SECONDS = 1.0
# The first steps are audited in depth, and the detectors look at them more often.
_WARM_UP_STEPS, _WARM_UP_SECONDS = 200, 8.0
_LEAST_ROUNDS = 5
_RANDOM = random.Random(0)


def interval(values):
    """The median, and its 95% bootstrap interval."""
    draws = (_RANDOM.choices(values, k=len(values)) for _ in range(2000))
    medians = sorted(map(statistics.median, draws))
    return statistics.median(values), medians[50], medians[-51]


def take_turns(plain, workload, variants, seconds):
    """`variants` gives each one's extra import path. Return each job's turns, one for a round."""
    with contextlib.ExitStack() as stack:
        jobs = {"plain": plain}
        for variant, path in variants.items():
            job = Job(workload, variant, python_path=path)
            jobs[variant] = stack.enter_context(contextlib.closing(job))
        plain.turn(3)
        step = plain.turn(2)["seconds"]
        for variant in variants:
            jobs[variant].turn(max(3, min(_WARM_UP_STEPS, round(_WARM_UP_SECONDS / step))))
        turns = {variant: [] for variant in jobs}
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline or len(turns["plain"]) < _LEAST_ROUNDS:
            for variant in _RANDOM.sample(list(jobs), len(jobs)):
                turns[variant].append(jobs[variant].turn(max(1, round(TURN_SECONDS / step))))
        return turns


def ratios(turns, variant, to="plain"):
    return [a["seconds"] / b["seconds"] for a, b in zip(turns[variant], turns[to], strict=True)]


def median_of(turns, figure):
    return statistics.median(turn[figure] for turn in turns)
