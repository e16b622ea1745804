"""The life of a process's agent: it starts with the first model, and ends at exit."""

from __future__ import annotations

import atexit
import multiprocessing.util
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gradaudit import sites, torch_internals
from gradaudit.backends import WRAPPER_BACKENDS
from gradaudit.backends.base.sharded import Sharded
from gradaudit.guard import guard
from gradaudit.hooks.events import Receiver
from gradaudit.hooks.route import ROUTE, handle
from gradaudit.notices import decline, mention
from gradaudit.options import OptionError, Options, disabled
from gradaudit.torch_internals.distributed import rank_and_world_size

if TYPE_CHECKING:
    from gradaudit.loop.agent import Agent
    from gradaudit.model.audited import AuditedModel
    from gradaudit.model.backend import Backend
    from gradaudit.model.keys import ModelKeys
    from gradaudit.ranks.identity import RunIdentity
    from gradaudit.report.link import Link


class Attachment:
    """Every process of a job loads this, so the agent and protobuf wait for the first model."""

    def __init__(self) -> None:
        self.agent: Agent | None = None
        # Every model is audited, unasked.
        self.automatic = False
        # The process trains through a wrapper, so its plain modules are no models of their own.
        self.has_wrapper = False
        self._overrides: dict[str, Any] = {}
        self._identity: RunIdentity | None = None
        self._keys: ModelKeys | None = None
        self._left_alone: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._asleep: Callable[[], Receiver] = Receiver
        self._inherited: list[object] = []
        # It may open before the agent starts, and from another thread.
        self._link: Link | None = None
        self._linking = threading.Lock()

    def audit_everything(self, until_awake: Callable[[], Receiver]) -> None:
        self.automatic, self._asleep = True, until_awake
        if self.agent is None:
            ROUTE.receiver = until_awake()

    def set_automatic(self, automatic: bool) -> None:
        """Whether the agent that is running also audits the models that are not attached."""
        if self.agent is not None:
            self.automatic = automatic
            self.agent.discovery.set_automatic(automatic)

    def reset(self) -> None:
        self.close()
        self.automatic = self.has_wrapper = False
        self._overrides = {}
        ROUTE.receiver, self._asleep = Receiver(), Receiver
        ROUTE.modules = False

    def take_options(self, overrides: Mapping[str, Any]) -> None:
        """Raises `OptionError`. Options that were given earlier hold until they are named again."""
        named = {name: value for name, value in overrides.items() if value is not None}
        options = Options.from_env(**(dict(overrides) | self._overrides | named))
        self._overrides |= named
        if self.agent is not None:
            self.agent.adopt(options, named.keys())

    def start(self) -> Agent | None:
        if self.agent is None and (prepared := self._prepare()) and (link := self.link()):
            from gradaudit.loop.agent import Agent
            from gradaudit.model.keys import ModelKeys

            for feature in torch_internals.missing_features():
                decline(f"torch {torch.__version__} lacks what {feature} needs; the rest works")
            self._keys = self._keys or ModelKeys()
            self.agent = Agent(prepared[0], link, self._keys)
            ROUTE.receiver = self.agent.receiver
        return self.agent

    def link(self) -> Link | None:
        with self._linking:
            if self._link is None and (prepared := self._prepare()):
                from gradaudit.report.link import Link

                self._link = Link(*prepared)
                atexit.register(self.close)
                # A forked `multiprocessing` child skips `atexit`.
                multiprocessing.util.Finalize(None, self.close, exitpriority=0)
            return self._link

    def is_reporting(self) -> bool:
        return (link := self._link) is not None and link.opened is not None

    def _prepare(self) -> tuple[Options, RunIdentity] | None:
        from gradaudit.ranks.identity import RunIdentity

        try:
            options = Options.from_env(**self._overrides)
        except OptionError as error:
            decline(str(error))
            return None
        self._identity = self._identity or RunIdentity(options)
        self._identity.offer()
        return options, self._identity

    def expect_wrapper(self) -> bool:
        if ROUTE.receiver.replaying or not self.automatic or disabled():
            return False
        self.note_wrapper()
        return self._prepare() is not None

    def note_wrapper(self) -> None:
        """What has trained without one so far was a trial, or is about to be wrapped."""
        self.has_wrapper = True
        if self.agent is not None:
            self.agent.discovery.set_automatic(False)
            reporter = self.agent.link.opened
            if reporter and reporter.rank.world_size != rank_and_world_size()[1]:
                self.close()

    def wants(self, wrapper: nn.Module) -> bool:
        models = self.agent.models if self.agent else None
        if not self.automatic or wrapper in self._left_alone:
            return False
        if models and (known := models.wrapped_in(wrapper)):
            return self._is_outdated(known)
        wrapped = (model for model in models or () if model.backend.wrapper_name)
        if any(id(wrapper) in model.network.module_paths() for model in wrapped):
            self._left_alone.add(wrapper)
        return wrapper not in self._left_alone

    def audit(self, wrapper: nn.Module) -> AuditedModel | None:
        self.note_wrapper()
        step = 0
        if self.agent and (known := self.agent.models.wrapped_in(wrapper)):
            if not self._is_outdated(known):
                return known
            step = known.step
            self.agent.remove(known)
        self._left_alone.add(wrapper)
        kind = next(each for each in WRAPPER_BACKENDS if each.claims(wrapper))
        if not any(parameter.requires_grad for parameter in wrapper.parameters()):
            mention(f"{type(wrapper).__name__} has no trainable parameter, and is not audited")
            if issubclass(kind, Sharded):
                kind.note_frozen(wrapper)
            return None
        if self._prepare() is None:
            return None
        backend = kind.around(wrapper)
        if isinstance(backend, str):
            decline(backend)
            return None
        self._left_alone.discard(wrapper)
        backend.step = step
        return self.adopt(backend)

    def _is_outdated(self, model: AuditedModel) -> bool:
        """It is audited afresh, but not in the middle of a step."""
        between_steps = self.agent is not None and model not in self.agent.recorder.log.unreduced
        return between_steps and model.backend.is_outdated()

    def leave_alone(self, root: nn.Module) -> None:
        for module in root.modules():
            self._left_alone.add(module)
            if self.agent and (model := self.agent.models.wrapped_in(module)):
                self.agent.remove(model)

    def adopt(self, backend: Backend) -> AuditedModel | None:
        if (agent := self.start()) is None:
            return None
        for plain in agent.models.unwrapped_with(backend.network.parameters.values()):
            agent.remove(plain)
        return agent.add(backend)

    def release(self, model: AuditedModel | None) -> None:
        """End its audit, if that still runs. With the last model, the agent ends too."""
        if self.agent is None:
            return
        ending = [each for each in self.agent.models if each is model]
        if ending and (wrapper := ending[0].backend.wrapper()) is not None:
            self._left_alone.add(wrapper)
        if len(self.agent.models) == len(ending) and not self.automatic:
            self.close()
        elif ending:
            self.agent.remove(ending[0])

    def close(self) -> None:
        agent, link, self.agent, self._link = self.agent, self._link, None, None
        if agent is not None:
            ROUTE.receiver = Receiver()
            handle(agent.close)
        elif link is not None:
            guard(link.close)

    def forked(self) -> None:
        """The child must not touch the parent's line, not even by freeing it."""
        agent, link, self.agent, self._link = self.agent, self._link, None, None
        self._linking = threading.Lock()
        if link is not None:
            self._inherited += (agent, link)
            if agent is not None:
                guard(agent.abandon)
            self.automatic &= link.opened is None or link.opened.rank.world_size == 1
            self._begin_anew()

    def _begin_anew(self) -> None:
        self._identity = self._keys = None
        ROUTE.receiver = self._asleep() if self.automatic else Receiver()

    def result_sent(self, args: Any, kwargs: Any) -> None:
        """A `Pool` kills its workers, so each ends its audit before it hands in a result."""
        if self.is_reporting() and self.automatic and multiprocessing.current_process().daemon:
            callers = (frame.f_globals.get("__name__") for frame in sites.frames())
            outside = (name for name in callers if not str(name).startswith("gradaudit."))
            if next(outside) == "multiprocessing.pool":
                self.close()
                self._begin_anew()


ATTACHMENT = Attachment()
