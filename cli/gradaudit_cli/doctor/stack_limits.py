"""The checks that cannot work on each stack. `docs/stacks.md` and `docs/sharded.md` say why."""

_DEEP = "deep audits"
_CAPSULE = "capsules of a whole step"
_UPDATES = "stuck parameters and stale gradients"
_LOST_LOSS = "the line of a loss that never reaches backward"
_DUPLICATES = "duplicate data"

STACK_LIMITS = {
    "no wrapper": ["--on-spike skip", _DUPLICATES],
    "FSDP2": [_LOST_LOSS],
    "FSDP1": [_DEEP, _CAPSULE, _LOST_LOSS],
    "ZeRO 0 to 2": [_CAPSULE, _UPDATES],
    "ZeRO 3": [_DEEP, _CAPSULE, _UPDATES, _LOST_LOSS],
    "tensor parallelism": [_DEEP, _CAPSULE, _LOST_LOSS, "a NaN's rows"],
    "pipelines": [_DEEP, _DUPLICATES],
}
