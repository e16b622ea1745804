"""Updates that cannot turn finite weights into others, so that nobody need read the weights."""

from torch.optim import SGD, Adam, AdamW, Optimizer

from gradaudit.torch_internals.optimizers import hooks_after_step

# Its square is far from float32's limit, and so is any step that it leads to.
MODEST_NORM = 1e12
_MODEST_RATE = 1e3
_LEAST_EPS = 1e-30


def is_harmless(optimizer: Optimizer) -> bool:
    """Given sound state, a modest gradient, and weights with at least float32's range."""
    if type(optimizer) not in (SGD, Adam, AdamW) or hooks_after_step(optimizer):
        return False
    for group in optimizer.param_groups:
        rate, decay, eps = group["lr"], group["weight_decay"], group.get("eps", 1)
        first, second = group.get("betas") or (group["momentum"], 0)
        # A setting that is a tensor may lie on a device, so it is not read.
        for setting in (rate, decay, eps, first, second):
            if not isinstance(setting, (int, float)) or not 0 <= setting <= _MODEST_RATE:
                return False
        if not (rate * decay <= 1 and eps >= _LEAST_EPS and first < 1 and second < 1):
            return False
    return True
