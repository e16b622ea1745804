"""Attaching by hand."""

from collections.abc import Mapping
from types import TracebackType
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradaudit import patches, torch_internals
from gradaudit.attachment import ATTACHMENT
from gradaudit.guard import guard
from gradaudit.options import Options, disabled
from gradaudit.torch_internals.compiler import compiled_inside
from gradaudit.torch_internals.fsdp import is_sharded
from gradaudit.watch.model import AuditedModel
from gradaudit_protos.connect import Credentials


class Handle:
    """Ends the audit of one model. It is also a context manager."""

    def __init__(self, model: AuditedModel | None) -> None:
        self._model = model

    def close(self) -> None:
        """Stop auditing and send what is left. Training can go on, unchanged."""
        model, self._model = self._model, None
        if model is not None:
            guard(ATTACHMENT.release, model)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


def attach(model: nn.Module, overrides: Mapping[str, Any]) -> Handle:
    inner = compiled_inside(model) if isinstance(model, nn.Module) else None
    wrapper = model if inner is None else inner
    if not isinstance(wrapper, DistributedDataParallel) and not is_sharded(wrapper):
        raise TypeError(
            "gradaudit.attach needs a DistributedDataParallel or fully_shard model,"
            f" not {type(wrapper).__name__}"
        )
    options = Options.from_env(**overrides)
    Credentials.from_env()
    if disabled():
        return Handle(None)
    guard(lambda: patches.install(automatic=False))
    if not torch_internals.has(torch_internals.WATCH):
        return Handle(None)
    named = {name for name, value in overrides.items() if value is not None}
    audited = guard(ATTACHMENT.attach_by_hand, wrapper, options, named)
    guard(ATTACHMENT.compiled, model)
    return Handle(audited)
