"""Whatever is sent, the answer is an acknowledgement or a clear refusal."""

import json
import random

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from auditor.reports import MODEL, Job, origin
from gradaudit_protos.folds import fold
from gradaudit_protos.kinds import KINDS
from gradaudit_protos.v1 import query_pb2
from gradaudit_protos.v1.ingest_pb2 import Batch, Bundle, Finding, RunEnd

BATCHES = 250
TEXTS = ["", "\0", "a\0b", "'; --", '"\n\\', "\x1b[2J", "%s{0}", "\U0001f4a5", "x" * 5000]
EXTREMES = {
    FieldDescriptor.CPPTYPE_STRING: TEXTS,
    FieldDescriptor.CPPTYPE_DOUBLE: [0, -1, 5e-324, 1e308, *map(float, ("nan", "inf", "-inf"))],
    FieldDescriptor.CPPTYPE_UINT64: [2**62, 2**63, 2**64 - 1],
    FieldDescriptor.CPPTYPE_UINT32: [2**31, 2**32 - 1],
    FieldDescriptor.CPPTYPE_INT64: [-(2**63), 2**63 - 1],
    FieldDescriptor.CPPTYPE_INT32: [-(2**31), 2**31 - 1],
    FieldDescriptor.CPPTYPE_ENUM: [99],
    FieldDescriptor.CPPTYPE_BOOL: [True],
}
# Values that get a batch past the checks and into the rules.
PLAUSIBLE = {
    "kind": KINDS,
    "model": [MODEL],
    "key": [MODEL, "other"],
    "severity": ["error", "warning", "info"],
    "verdict": ["reproduced", "not_reproduced"],
    "activity": ["", "checkpoint"],
    "run_id": ["a", "b", "c", "d"],
    "attempt_id": ["first"],
    "world_size": [4],
    "role": [1, 2, 3],
}


def scalar(dice, field):
    if field.type == field.TYPE_BYTES:
        return dice.randbytes(dice.randrange(9))
    ordinary = PLAUSIBLE.get(field.name)
    risk = 0.3 if field.cpp_type in (field.CPPTYPE_DOUBLE, field.CPPTYPE_STRING) else 0.02
    if dice.random() < (0.01 if ordinary or field.name == "id" else risk):
        return dice.choice(EXTREMES[field.cpp_type])
    if ordinary:
        return dice.choice(ordinary)
    if field.cpp_type == field.CPPTYPE_STRING:
        return f"n{dice.randrange(50)}"
    if field.cpp_type == field.CPPTYPE_BOOL:
        return dice.random() < 0.2
    return (
        dice.choice([0.5, 1, 1e4]) if field.cpp_type == field.CPPTYPE_DOUBLE else dice.randrange(4)
    )


def scramble(dice, message):
    """Fill every field, whatever the protocol has grown to."""
    length = dice.randrange(4)
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        count = length if dice.random() < 0.9 else dice.randrange(4)
        if isinstance(value, Message):
            if dice.random() < 0.9:
                scramble(dice, value)
        elif isinstance(value, str | bytes | int | float):
            if not field.has_presence or dice.random() < 0.7:
                setattr(message, field.name, scalar(dice, field))
        elif field.message_type is None:
            value.extend(scalar(dice, field) for _ in range(count))
        elif field.message_type.GetOptions().map_entry:
            value[dice.choice([*TEXTS, "queue_full"])] = scalar(dice, field.message_type.fields[1])
        else:
            for _ in range(count):
                scramble(dice, value.add())
    return message


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 4))])
def test_no_message_breaks_the_auditor(start, db, seed):
    auditor, dice = start(db), random.Random(seed + db.startswith("postgres"))
    deliver = auditor.channel.unary_unary("/gradaudit.v1.Ingest/Deliver")
    end_run = auditor.channel.unary_unary("/gradaudit.v1.Ingest/EndRun")
    report = auditor.channel.stream_stream("/gradaudit.v1.Ingest/Stream")

    def message(kind):
        data = bytearray(scramble(dice, kind()).SerializeToString())
        if data and dice.random() < 0.1:
            data[dice.randrange(len(data))] = dice.randrange(256)
        return bytes(data)

    def bundle(first):
        """Two ranks' batches, whose findings are also folded."""
        made = scramble(dice, Bundle()) if dice.random() < 0.2 else Bundle(number=1)
        for sender in range(2):
            batch = scramble(dice, made.batches.add())
            batch.sender, batch.rank.run_id = sender, first.rank.run_id
            made.folds.extend(fold((sender, each) for each in batch.findings))
        for each in made.folds:
            each.own[:] = [message(Finding) if dice.random() < 0.1 else own for own in each.own]
        return made.SerializeToString()

    codes = []
    for _ in range(BATCHES):
        try:
            if (roll := dice.random()) < 0.6:
                deliver(message(Batch), timeout=30)
            elif roll < 0.99:
                first = scramble(dice, Batch())
                list(report(iter([bundle(first), bundle(first)]), timeout=30))
            else:
                end_run(message(RunEnd), timeout=30)
            codes.append("OK")
        except grpc.RpcError as error:
            codes.append(error.code().name)
    assert set(codes) <= {"OK", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
    assert codes.count("OK") > BATCHES / 4

    auditor.deliver(Job().batch(0, origin(3)))
    incidents = auditor.incidents()
    assert len({incident["kind"] for incident in incidents}) >= 6
    json.dumps([incidents, auditor.queries.runs(), auditor.queries.hosts()], allow_nan=False)
    for text in TEXTS[1:]:
        assert auditor.incidents(name=text, run_id=text, kind=text) == []
    for method in query_pb2.DESCRIPTOR.services_by_name["Query"].methods:
        ask = auditor.channel.unary_unary(f"/gradaudit.v1.Query/{method.name}")
        for field in method.input_type.fields:
            for text in TEXTS if field.type == field.TYPE_STRING else ():
                request = getattr(query_pb2, method.input_type.name)()
                value = text if isinstance(getattr(request, field.name), str) else [text]
                try:
                    ask(type(request)(**{field.name: value}).SerializeToString(), timeout=30)
                except grpc.RpcError as error:
                    assert error.code().name in ("NOT_FOUND", "INVALID_ARGUMENT"), field.full_name
    assert auditor.metric("internal_errors_total") == auditor.metric("store_errors_total") == 0
