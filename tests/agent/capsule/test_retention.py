"""The order in which capsules make room."""

from pathlib import Path

from gradaudit.capsule.folder import Label, Stored
from gradaudit.capsule.retention import MAX_CAPSULES, choose_removals

NOW = 1e9


def folder(*capsules: tuple[str, str, str], replayed="", kept="", borrows=None) -> list[Stored]:
    """Each is a name, a run and a fault. They are given oldest first, and have one byte each."""
    return [
        Stored(
            name=name,
            path=Path(name),
            label=Label(run_id=run, fault=fault, borrows_from=(borrows or {}).get(name, "")),
            size=1,
            written_at=number,
            replayed_at=NOW - 60 if name == replayed else 0,
            kept=name == kept,
        )
        for number, (name, run, fault) in enumerate(capsules)
    ]


def removed(capsules: list[Stored], limit: int = 0) -> list[str]:
    return [each.name for each, _ in choose_removals(capsules, capsules[-1].name, limit, NOW)]


CAPSULES = (
    ("only", "a", "log"),
    ("first", "b", "div"),
    ("in another run", "c", "div"),
    ("again", "c", "div"),
    ("newest", "d", "exp"),
)


def test_recurrences_go_before_a_faults_only_capsule():
    assert removed(folder(*CAPSULES), limit=5) == []
    assert removed(folder(*CAPSULES), limit=4) == ["again"]
    assert removed(folder(*CAPSULES)) == ["again", "in another run", "only", "first"]


def test_one_in_use_goes_last_and_a_kept_one_never():
    capsules = folder(*CAPSULES, replayed="again", kept="only")
    assert removed(capsules) == ["in another run", "first", "again"]


def test_one_that_lends_its_weights_outlasts_the_borrower():
    capsules = (("lender", "a", "log"), ("borrower", "a", "div"), ("newest", "a", "exp"))
    assert removed(folder(*capsules, borrows={"borrower": "lender"})) == ["borrower", "lender"]
    assert removed(folder(*capsules, borrows={"newest": "lender"})) == ["borrower"]


def test_small_capsules_are_bounded_by_number():
    capsules = folder(*((str(number), "", "") for number in range(MAX_CAPSULES + 1)))
    assert removed(capsules, limit=1 << 30) == ["0"]
