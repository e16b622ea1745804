"""The function mode leaves torch's stack in the midst of a script, and must not trip torch up."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import handle_torch_function, has_torch_function

from gradaudit.hooks.function_mode import FunctionMode
from gradaudit.torch_internals.modes import set_function_mode


def overridable(x):
    """As a library writes a function that a mode or a subclass may take over."""
    if has_torch_function((x,)):
        return handle_torch_function(overridable, (x,), x.clone())
    return x


LINES = {
    "a function in Python, of a new tensor": lambda x: F.relu(torch.ones(2)),
    "a function in Python, of an operator": lambda x: F.relu(x * 1),
    "two functions in Python": lambda x: F.relu(F.relu(x)),
    "an operator in Python": lambda x: 2 - x * 1,
    "a library's own function": overridable,
    "methods": lambda x: x.abs().abs(),
}


@pytest.mark.parametrize("line", LINES)
def test_it_leaves_without_disturbing_the_script(line):
    x, abandoned = torch.ones(2), FunctionMode(lambda *_: None)
    set_function_mode(abandoned, True)
    try:
        results = [LINES[line](x) for _ in range(3)]
        left = torch._C._len_torch_function_stack() == 0
    finally:
        set_function_mode(abandoned, False)
    assert left
    assert all(each.tolist() == [1, 1] for each in results)
