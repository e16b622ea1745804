"""Flags, variables, Python names and RPCs of released versions are only ever added to."""

import importlib
from functools import reduce

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from released import interface
from released.comparing import losses, recorded


def test_flags_keep_their_variables_and_defaults(release):
    then = recorded(release, "interface")
    assert losses(then["commands"], interface.commands()) == []
    assert losses(then["agent_variables"], interface.agent_variables()) == []


def test_python_names_take_the_calls_that_they_took(release):
    for name, then in recorded(release, "interface")["python_names"].items():
        module, _, path = name.partition(":")
        if module not in interface.MODULES:  # No user's doc has shown it.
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


def test_messages_and_rpcs_keep_every_part(release):
    def parts(descriptors: FileDescriptorSet) -> set[tuple[str, bytes]]:
        def of(owners, members: str):
            for owner in owners:
                for member in getattr(owner, members):
                    if members == "field":  # Each optional field has a group of its own.
                        member.ClearField("oneof_index")
                    yield owner.name, member.SerializeToString()

        return {
            part
            for file in descriptors.file
            for part in (
                (file.name, file.package.encode()),
                *of(file.message_type, "field"),
                *of(file.message_type, "nested_type"),
                *of(file.enum_type, "value"),
                *of(file.service, "method"),
            )
        }

    then = parts(FileDescriptorSet.FromString((release / "descriptors.bin").read_bytes()))
    assert len(then) > 100
    assert then - parts(interface.descriptors()) == set()
