"""Attaching by hand."""

import os
import weakref
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from torch import nn

from gradaudit import torch_internals
from gradaudit.backends import WRAPPER_BACKENDS
from gradaudit.backends.unwrapped.single import SingleProcess, readable
from gradaudit.guard import guard
from gradaudit.hooks.route import ROUTE, handle
from gradaudit.model.audited import AuditedModel
from gradaudit.model.network import Network
from gradaudit.model.roots import unwrapped
from gradaudit.notebook import is_notebook
from gradaudit.notices import mention
from gradaudit.options import disabled, misspelt_variables
from gradaudit.run_dir.launch import Launch
from gradaudit.startup import patches
from gradaudit.startup.attachment import ATTACHMENT
from gradaudit.torch_internals.distributed import is_one_of_several_ranks
from gradaudit_protos.connect import Credentials


class Handle:
    """The audit of one model. It is also a context manager."""

    def __init__(self, model: AuditedModel | None, *, ends_all: bool = False) -> None:
        self._ends_all = ends_all
        # The script may drop its model and keep this.
        self._model = None if model is None else weakref.ref(model)
        self._link = ATTACHMENT.agent.link if model and ATTACHMENT.agent else None
        self._key = model.key if model else None

    @property
    def incidents(self) -> list[dict[str, Any]]:
        """What this process has found in the model so far, as `--json` prints it."""
        from gradaudit.startup.own_incidents import incidents_of

        if ATTACHMENT.agent is not None and ROUTE.is_current():
            handle(ATTACHMENT.agent.verdicts.settle)
        reporter = self._link.opened if self._link else None
        batches = reporter.all_findings() if reporter else []
        return incidents_of(each for each in batches if each.findings[0].model == self._key)

    def close(self) -> None:
        """Stop auditing and send what is left. Training can go on, unchanged."""
        model, self._model = self._model, None
        if model is not None:
            if self._ends_all:
                handle(ATTACHMENT.set_automatic, False)
            handle(ATTACHMENT.release, model())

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
    if not isinstance(model, nn.Module):
        raise TypeError(f"gradaudit.attach needs a torch.nn.Module, not {type(model).__name__}")
    inner = unwrapped(model)
    wrapped = any(backend.claims(inner) for backend in WRAPPER_BACKENDS)
    if not wrapped and is_one_of_several_ranks():
        raise TypeError(
            "on several ranks, gradaudit.attach needs the DistributedDataParallel or fully_shard"
            f" model, not {type(inner).__name__}"
        )
    ATTACHMENT.take_options(overrides)
    Credentials.from_env()
    if Launch.from_env() is None:  # The wrapper has warned already.
        for warning in misspelt_variables(os.environ):
            mention(warning)
    if disabled():
        return Handle(None)
    guard(lambda: patches.install(automatic=False))
    if not torch_internals.has(torch_internals.WATCH):
        return Handle(None)
    audited = handle(ATTACHMENT.audit if wrapped else _audit_plain, inner)
    handle(ROUTE.receiver.module_compiled, model)
    # In a notebook, the cell that builds the model may be run again without this call.
    follows = is_notebook() and not (ATTACHMENT.has_wrapper or Launch.from_env())
    if follows and audited is not None:
        handle(ATTACHMENT.set_automatic, True)
    return Handle(audited, ends_all=follows)


def _audit_plain(module: nn.Module) -> AuditedModel | None:
    """An earlier audit of it ends, so that a notebook's cell can be run again."""
    parameters = [each for each in module.parameters() if readable(each)]
    if not parameters:
        mention(f"{type(module).__name__} has no trainable parameter")
        return None
    if (agent := ATTACHMENT.start()) is None:
        return None
    ids = set(map(id, parameters))
    for earlier in [each for each in agent.models if not ids.isdisjoint(each.network.names)]:
        if earlier.backend.wrapper_name:
            return earlier
        agent.remove(earlier)
    agent.start_afresh()
    model = agent.add(SingleProcess(Network([module], parameters), from_the_start=True))
    agent.recorder.record_early()
    agent.begin()
    return model
