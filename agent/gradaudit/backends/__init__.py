"""One file for each way to train. `model/backend.py` says what each must answer."""

from gradaudit.backends.ddp import DDP
from gradaudit.backends.ddp_variants import DDPVariants
from gradaudit.backends.deepspeed import DeepSpeed
from gradaudit.backends.fsdp1 import FSDP1
from gradaudit.backends.fsdp2 import FSDP2
from gradaudit.model.backend import WrapperBackend

# `unwrapped/` takes the models that have none of these wrappers. The first claim holds.
WRAPPER_BACKENDS: tuple[type[WrapperBackend], ...] = (
    DDPVariants,
    DDP,
    DeepSpeed,
    FSDP1,
    FSDP2,
)
