"""The same reports give the same incidents in any order, with any duplication or delay."""

from hypothesis import given, settings
from hypothesis import strategies as st

from auditor.reports import cause, finding, progress, site
from auditor.story import Story
from gradaudit_protos.kinds import KINDS
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, ROLE_RECEIVED, ROLE_SUSPECT

WORLD = 3
ROUNDS = range(8)

ranks = st.integers(0, WORLD - 1)
causes = st.none() | st.builds(
    cause,
    st.integers(1, 2),
    phase=st.sampled_from(["input", "backward"]),
    saved_site=st.none() | st.just(site(3)),
)


@st.composite
def revisions(draw):
    """One rank's revisions of one finding. Even its kind may change between them."""
    rank, id, round = draw(ranks), draw(st.uuids()).hex, draw(st.sampled_from(ROUNDS))
    kinds = st.sampled_from(["nonfinite"] * 6 + [k for k in KINDS if k != "rank_stall"])
    history = []
    for revision in range(1, draw(st.integers(2, 4))):
        count = draw(st.integers(1, 3))
        evidence = {
            "local_max": draw(st.none() | st.just(1.0)),
            "share_overflows": draw(st.booleans()),
            "norm": draw(st.sampled_from([60.0, 1e4])),
            "usual_norm": 1.0,
        }
        revised = finding(
            draw(kinds),
            round,
            id=id,
            revision=revision,
            role=draw(st.sampled_from([ROLE_ORIGIN, ROLE_RECEIVED, ROLE_SUSPECT])),
            severity=draw(st.sampled_from(["error", "warning"])),
            step=max(0, round - draw(st.integers(0, 1))),
            count=count,
            last_round=round + count - 1,
            cause=draw(causes),
            verdict=draw(st.sampled_from(["", "reproduced", "not_reproduced"])),
            diagnosing=draw(st.booleans()),
            evidence=evidence,
        )
        history.append((rank, revised))
    return history


@st.composite
def reports(draw):
    items = [item for history in draw(st.lists(revisions(), max_size=10)) for item in history]
    odd, first = draw(ranks), draw(st.integers(0, 12))
    for rank in range(WORLD):
        digests = {number: 7 for number in ROUNDS if rank == odd and number >= first}
        items += [(rank, progress(half, None, digests)) for half in (ROUNDS[:4], ROUNDS[4:])]
    return items


def outcome(items, delays):
    story = Story(WORLD)
    for (rank, item), delay in zip(items, delays, strict=True):
        story.wait(delay).send(rank, item)
    incidents = story.end().incidents
    for incident in incidents:
        if incident["kind"] == "replica_drift":
            # No rank saw it, so its time is when the auditor did.
            del incident["time"]
    return incidents


@settings(max_examples=200, deadline=None, derandomize=True)
@given(reports(), st.data())
def test_order_duplication_and_delay_change_nothing(items, data):
    repeated = items + data.draw(st.lists(st.sampled_from(items), max_size=6))
    shuffled = data.draw(st.permutations(repeated))
    pauses = st.lists(
        st.sampled_from([0, 0.5, 200]), min_size=len(shuffled), max_size=len(shuffled)
    )
    assert outcome(shuffled, data.draw(pauses)) == outcome(items, [0] * len(items))
