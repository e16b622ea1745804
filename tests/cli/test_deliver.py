"""`gradaudit deliver`, and the spool reader under bad input."""

import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cli.harness import auditor, gradaudit, query
from cli.stand_in import batch, identity
from gradaudit.report.spool import Spool, SpoolError, read_spooled, spooled_files
from gradaudit_cli.delivery import import_spool
from gradaudit_protos.v1.ingest_pb2 import Batch

MAGIC = b"gradaudit spool 1\n"
SOUND = batch(identity(process_id="p"), id="f", time=1_700_000_000).SerializeToString()


def framed(payload: bytes) -> bytes:
    return MAGIC + zlib.crc32(payload).to_bytes(4, "big") + payload


@st.composite
def mutations(draw, original: bytes) -> bytes:
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])


@pytest.fixture
def spool(tmp_path):
    """Two sound findings, one of them held, a damaged file and one that names no run."""
    folder = tmp_path / ".gradaudit"
    rank = identity(process_id="p")
    Spool(folder, "p").put(batch(rank, 3))
    Spool(folder, "p").put(batch(rank, 6), held=True)
    Spool(folder, "p").put(batch(identity(run_id=""), id="nameless"))
    (folder / "spool/p/torn.finding").write_bytes(framed(SOUND)[:-5])
    return folder


def check_delivery(tmp_path, spool, *source: str) -> None:
    for delivered in ("2 findings", "0 findings"):
        result = gradaudit(tmp_path, "deliver", *source)
        assert (result.returncode, result.stdout) == (1, f"Delivered {delivered}.\n")
        assert "torn.finding is damaged" in result.stderr
        assert "nameless.finding was refused" in result.stderr
    assert [path.stem for path in spooled_files(spool)] == ["nameless", "torn"]
    assert sorted(found["step"] for found in query(tmp_path, "incidents", *source)) == [3, 6]


def test_deliver_into_the_embedded_store_keeps_and_names_bad_files(tmp_path, spool):
    check_delivery(tmp_path, spool)


def test_deliver_to_an_auditor_needs_its_token_and_keeps_bad_files(tmp_path, spool):
    with auditor(tmp_path, GRADAUDIT_TOKEN="secret") as (address, _):
        refused = gradaudit(tmp_path, "deliver", "--auditor", address, GRADAUDIT_TOKEN="guess")
    assert refused.returncode == 1
    assert "guess" not in refused.stderr
    assert len(spooled_files(spool)) == 4
    with auditor(tmp_path) as (address, _):
        check_delivery(tmp_path, spool, "--auditor", address)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(mutations(framed(SOUND)) | st.binary())
def test_a_damaged_file_is_never_read_as_something_else(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged.finding"
    path.write_bytes(data)
    try:
        assert read_spooled(path) == Batch.FromString(SOUND) or data == framed(b"")
    except SpoolError as error:
        assert str(path) in str(error)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(mutations(SOUND), min_size=1, max_size=10))
def test_any_payload_with_a_right_checksum_is_delivered_or_kept(tmp_path_factory, payloads):
    folder = tmp_path_factory.mktemp("spool")
    paths = [folder / f"{number}.finding" for number in range(len(payloads))]
    for path, payload in zip(paths, payloads, strict=True):
        path.write_bytes(framed(payload))
    outcome = import_spool(folder.parent / "fuzzed.db", paths)
    assert outcome.delivered + len(outcome.kept) == len(paths)
    assert sum(path.exists() for path in paths) == len(outcome.kept)
