"""One file for each way to train. `watch/backend.py` says what each must answer."""

from gradaudit.backends.ddp import DDP
from gradaudit.backends.deepspeed import DeepSpeed
from gradaudit.backends.fsdp1 import FSDP1
from gradaudit.backends.fsdp2 import FSDP2
from gradaudit.backends.pipeline import Pipeline
from gradaudit.watch.backend import WrapperBackend

# `unwrapped/` takes the models that have none of these wrappers.
WRAPPER_BACKENDS: tuple[type[WrapperBackend], ...] = (DDP, DeepSpeed, FSDP1, FSDP2, Pipeline)
