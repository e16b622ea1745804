"""Every patch against those who read a function and do not only call it."""

import importlib
import inspect
import pickle
import sys

import pytest

from gradaudit.hooks import patching
from gradaudit.startup import patches

# These import quickly, and torch does not import them itself.
LATE = ("torch.distributed.checkpoint", "torch.distributed.fsdp", "torch.distributed.pipelining")


@pytest.fixture(scope="module")
def replaced():
    """For each patch: where it lies, and the function before, during and after."""
    for name in LATE:
        importlib.import_module(name)
    places = {
        f"{group.module}.{path}": place[:2]
        for group in patches._table()
        if group.module in sys.modules and not group.on_demand
        for path in group.patches
        if (place := patches._place_of(sys.modules[group.module], path))
    }

    def look():
        return {path: vars(owner).get(name) for path, (owner, name) in places.items()}

    before = look()
    patches.install(automatic=False)
    during = look()
    pickled = {path: round_trip(each) for path, each in during.items()}
    patches.uninstall()
    after = look()
    return [(path, before[path], during[path], after[path], pickled[path]) for path in places]


def round_trip(function):
    try:
        return pickle.loads(pickle.dumps(function)) is function
    except (pickle.PicklingError, TypeError, AttributeError):
        return False


def test_each_is_installed_and_taken_out_again(replaced):
    assert len(replaced) > 90 and not patching.is_patched()
    assert [path for path, old, new, last, _ in replaced if new is old or last is not old] == []


def test_each_has_the_name_the_signature_and_the_docstring_of_its_original(replaced):
    def seen(function):
        function = getattr(function, "__func__", function)
        return function.__name__, function.__doc__, inspect.signature(function)

    in_python = [each for each in replaced if inspect.isfunction(each[1])]
    assert [path for path, old, new, *_ in in_python if seen(old) != seen(new)] == []


def test_each_that_could_be_pickled_by_its_name_still_can(replaced):
    lost = [path for path, old, _, _, pickled in replaced if old and round_trip(old) > pickled]
    lost.remove("torch.nn.Module.__call__")  # A bound method is pickled by its object.
    assert lost == []
