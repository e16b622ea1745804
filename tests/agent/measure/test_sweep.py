from collections import deque

import pytest
import torch

from gradaudit.measure.readings import Readings
from gradaudit.measure.sweep import Sweep


def swept(parameters, first):
    digests, readings = deque(), Readings()
    sweep = Sweep(parameters, digests)
    for number in range(first, first + 1000):
        sweep.advance(number, readings)
        readings.flush(torch.device("cpu"))
    return list(digests)


@pytest.mark.parametrize(("position", "index"), [(0, 0), (1, 0), (1, 7_654_321), (1, -1), (2, -1)])
def test_the_least_change_to_one_value_shows_within_1000_steps(position, index):
    parameters = [torch.ones(3), torch.ones(10_000_000), torch.ones(7, dtype=torch.bfloat16)]
    before = swept(parameters, first=123)
    changed = parameters[position]
    changed[index] = 1 + torch.finfo(changed.dtype).eps
    pairs = zip(before, swept(parameters, first=123), strict=True)
    columns = (zip(old.parameters, old.values, new.values, strict=True) for old, new in pairs)
    assert {at for column in columns for at, old, new in column if old != new} == {position}
