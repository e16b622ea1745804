"""The state of every global random generator that a model may draw from."""

import random
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor


class RandomState(NamedTuple):
    cpu: Tensor
    device: Tensor | None
    python: Any
    numpy: Any

    @classmethod
    def capture(cls, device: torch.device) -> "RandomState":
        numpy = sys.modules.get("numpy.random")
        accelerator = None if device.type == "cpu" else torch.get_device_module(device)
        return cls(
            torch.get_rng_state(),
            accelerator.get_rng_state(device) if accelerator else None,
            random.getstate(),
            numpy.get_state(legacy=False) if numpy else None,
        )

    def restore(self, device: torch.device) -> None:
        torch.set_rng_state(self.cpu)
        if self.device is not None and device.type != "cpu":
            torch.get_device_module(device).set_rng_state(self.device, device)
        random.setstate(self.python)
        if self.numpy is not None and (numpy := sys.modules.get("numpy.random")):
            numpy.set_state(self.numpy)
