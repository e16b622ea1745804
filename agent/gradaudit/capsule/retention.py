"""Which capsules make room when the folder is full, and why those."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from gradaudit.capsule.folder import Stored

# However small they are, since a rank reads every label when it saves one.
MAX_CAPSULES = 500
# For this long after a replay, a capsule is taken to be in use.
_IN_USE_SECONDS = 7 * 86_400


def choose_removals(
    capsules: Sequence[Stored], newest: str, limit: int, now: float
) -> list[tuple[Stored, str]]:
    """Recurrences within a run go first, then those across runs, then a fault's only capsule.

    Those in use go after all of them. A kept capsule stays, and so do `newest` and one whose
    weights another needs, even if the folder is then over `limit` bytes.
    """

    def in_use(each: Stored) -> bool:
        return now - each.replayed_at < _IN_USE_SECONDS

    def spare(group_of: Callable[[Stored], Hashable], pool: Sequence[Stored]) -> set[str]:
        """All but the one that stands for each group."""
        best = sorted(pool, key=lambda each: (not each.kept, not in_use(each), each.written_at))
        first = {group_of(each): each.name for each in reversed(best)}
        return {each.name for each in pool if each.label.fault} - set(first.values())

    in_run = spare(lambda each: (each.label.run_id, each.label.fault), capsules)
    others = [each for each in capsules if each.name not in in_run]
    across_runs = spare(lambda each: each.label.fault, others)

    def turn(each: Stored) -> tuple[float, int, float]:
        tier = 0 if each.name in in_run else 1 if each.name in across_runs else 2
        return each.replayed_at * in_use(each), tier, each.written_at

    queue = sorted((each for each in capsules if not each.kept and each.name != newest), key=turn)
    borrowers = Counter(each.label.borrows_from for each in capsules)
    size, count = sum(each.size for each in capsules), len(capsules)
    removals = []
    while size > limit or count > MAX_CAPSULES:
        chosen = next((each for each in queue if not borrowers[each.name]), None)
        if chosen is None:
            break
        bound = (
            f"{limit >> 20:,} MB (--capsules-total-mb)" if size > limit else f"{MAX_CAPSULES} files"
        )
        why = (
            "its fault had another capsule"
            if chosen.name in in_run | across_runs
            else "it had been unused the longest"
        )
        removals.append((chosen, f"to keep the capsules within {bound}: {why}"))
        queue.remove(chosen)
        borrowers[chosen.label.borrows_from] -= 1
        size, count = size - chosen.size, count - 1
    return removals
