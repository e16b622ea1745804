"""What the user calls a tensor that the step was handed."""

import inspect
import re

from gradaudit.model.roots import unwrapped
from gradaudit.record.entries import MODEL, Entry, ExternalTensor


def argument_name(external: ExternalTensor, entry: Entry) -> str:
    """`args[0]['tokens']` becomes `batch['tokens']`, where the callee's signature is known."""
    match = re.fullmatch(r"(?:args\[(\d+)\]|(?:kwargs)?\['(\w+)'\])(.*)", external.name)
    if match is None:
        return external.name
    index, keyword, rest = match.groups()
    target = entry.target if entry.module is None else unwrapped(entry.module).forward
    if not keyword:
        try:
            parameters = list(inspect.signature(target).parameters.values())[: int(index) + 1]
        except (TypeError, ValueError):
            parameters = []
        named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        keyword = named[-1] if len(named) > int(index) else f"argument {index}"
    if external.name.startswith("[") and entry.inside is not None:
        return f"{keyword}{rest} of {entry.inside.name}"
    is_model = entry.kind == MODEL or bool(entry.models and entry.module is not None)
    callee = "the model" if is_model else getattr(target, "__name__", "the loss")
    return f"{keyword}{rest} of {'the loss' if callee == 'forward' else callee}"
