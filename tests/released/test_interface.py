"""Released flags, variables, Python names, metrics and stored messages are only ever added to."""

import importlib
from functools import reduce

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from prometheus_client.parser import text_string_to_metric_families

from gradaudit_auditor.metrics import METRICS
from released import interface
from released.comparing import losses, recorded

# These only pass between a job and an auditor of one release.
TRANSIENT = {"Ingest", "Ack", "WrapperNote"}


def test_flags_keep_their_variables_and_defaults(release):
    then = recorded(release, "interface")
    assert losses(then["commands"], interface.commands()) == []
    assert losses(then["agent_variables"], interface.agent_variables()) == []


def test_python_names_take_the_calls_that_they_took(release):
    for name, then in recorded(release, "interface")["python_names"].items():
        module, _, path = name.partition(":")
        if module not in interface.MODULES:
            continue
        value = reduce(getattr, path.split("."), importlib.import_module(module))
        if then is None:
            continue
        now = interface.parameters(value)
        positional = then[: then.index("*")] if "*" in then else then
        positional = [each.rstrip("=") for each in positional if not each.startswith("**")]
        assert [each.rstrip("=") for each in now[: len(positional)]] == positional, name
        assert all(each in now or f"{each}=" in now for each in then if each != "*"), name
        assert all(each in then for each in now if each[0] != "*" and each[-1] != "="), name


def test_stored_messages_and_the_query_service_keep_every_part(release):
    def parts(descriptors: FileDescriptorSet) -> set[tuple[str, bytes]]:
        def of(file_name: str, owners, members: str):
            for owner in (each for each in owners if each.name not in TRANSIENT):
                for member in getattr(owner, members):
                    if members == "field":  # Each optional field has a group of its own.
                        member.ClearField("oneof_index")
                    if members == "field" and "ingest" in file_name:  # Only its number is stored.
                        member.ClearField("name")
                        member.ClearField("json_name")
                    yield owner.name, member.SerializeToString()

        return {
            part
            for file in descriptors.file
            for part in (
                (file.name, file.package.encode()),
                *of(file.name, file.message_type, "field"),
                *of(file.name, file.message_type, "nested_type"),
                *of(file.name, file.enum_type, "value"),
                *of(file.name, file.service, "method"),
            )
        }

    then = parts(FileDescriptorSet.FromString((release / "descriptors.bin").read_bytes()))
    assert len(then) > 100
    assert then - parts(interface.descriptors()) == set()


def test_metrics_keep_their_names_and_labels(release):
    families = text_string_to_metric_families((release / "metrics.txt").read_text())
    then = {(each.name, *sorted(each.labels)) for family in families for each in family.samples}
    now = {(f"gradaudit_{name}", *sorted(labels.split())) for name, labels, _ in METRICS}
    assert len(then) > 20
    assert then - now == set()
