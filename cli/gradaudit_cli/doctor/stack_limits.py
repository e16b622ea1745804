"""The checks that cannot work on each stack. `docs/meshes.md` and `docs/sharded.md` say why."""

_DEEP = "deep audits"
_CAPSULE = "a replay without the script"
_UPDATES = "stuck parameters and stale gradients"
_DUPLICATES = "duplicate data"

STACK_LIMITS = {
    "ranks, no wrapper": [_DUPLICATES, "--on-spike skip"],
    "FSDP2": [f"{_CAPSULE}, with weights over 64 MB"],
    "FSDP1": [_DEEP, _CAPSULE],
    "ZeRO 0 to 2": [_CAPSULE, _UPDATES],
    "ZeRO 3": [_DEEP, _CAPSULE, _UPDATES],
    "tensor parallelism": [_DEEP, _CAPSULE, "a NaN's rows"],
    "pipelines": [_DEEP, _DUPLICATES, "rows"],
}
