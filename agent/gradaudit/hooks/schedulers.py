"""The lines that built and stepped each optimizer's scheduler."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from gradaudit import sites
from gradaudit.hooks.patching import demand
from gradaudit.sites import Stack

STEPS = "scheduler steps"


@dataclass(slots=True)
class Scheduler:
    built: Stack = ()
    # Its latest `step()`, and how many there have been since `count_steps`.
    stepped: Stack = ()
    steps: int = 0


_schedulers: "weakref.WeakKeyDictionary[Optimizer, Scheduler]" = weakref.WeakKeyDictionary()


def of(optimizer: Optimizer) -> Scheduler:
    # Accelerate and Lightning may give the scheduler their wrapper of the optimizer.
    return _schedulers.setdefault(getattr(optimizer, "optimizer", optimizer), Scheduler())


def count_steps() -> None:
    """Until a rate is in doubt, a scheduler's `step` is left as it is."""
    demand(STEPS)


def built(args: Any, kwargs: Any) -> None:
    if isinstance(optimizer := args[1] if len(args) > 1 else kwargs.get("optimizer"), Optimizer):
        of(optimizer).built = sites.current_stack()


def stepped(args: Any, kwargs: Any) -> None:
    if isinstance(optimizer := getattr(args[0], "optimizer", None), Optimizer):
        scheduler = of(optimizer)
        scheduler.stepped = sites.current_stack()
        scheduler.steps += 1
