"""What the installed gradaudit offers to programs, as data that two releases can be compared by."""

import importlib
import inspect
from typing import Any

import click
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from gradaudit.options import Options
from gradaudit_cli.main import gradaudit
from gradaudit_protos.v1 import ingest_pb2, query_pb2

# What the docs offer to programs. The other modules are private.
MODULES = ("gradaudit", "gradaudit_protos.v1.query_pb2_grpc")


def descriptors() -> FileDescriptorSet:
    found = FileDescriptorSet()
    for module in (ingest_pb2, query_pb2):
        module.DESCRIPTOR.CopyToProto(found.file.add())
    return found


def commands() -> dict[str, Any]:
    """Each command's flags, with their variables and defaults."""
    return {
        name: {
            flag: {
                "variable": option.envvar,
                "default": str(option.default) if option.show_default else None,
                "takes_value": not option.is_flag,
                "repeats": option.multiple,
            }
            for option in command.params
            if isinstance(option, click.Option)
            for flag in option.opts
        }
        for name, command in gradaudit.commands.items()
    }


def agent_variables() -> dict[str, str]:
    return Options().to_env()


def python_names() -> dict[str, Any]:
    """The `parameters` of every public name, by `module:name`."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name, value in vars(module).items():
            own = getattr(value, "__module__", None) == module.__name__
            exported = (
                name in module.__all__ if hasattr(module, "__all__") else own or name.isupper()
            )
            if name.startswith("_") or not exported:
                continue
            found[f"{module.__name__}:{name}"] = parameters(value)
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    key = f"{module.__name__}:{name}.{member}"
                    found[key] = parameters(getattr(value, member))
    return found


def parameters(value: Any) -> list[str] | None:
    """Such as `["path", "*", "debug="]`, where `=` marks a default. None without a signature."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    names = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in names:
            names.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        names.append(stars + each.name + ("" if each.default is each.empty else "="))
    return names
