"""The values of a finding's and an incident's `kind`."""

KINDS = (
    "nonfinite",
    "scaler_overflow",
    "version_conflict",
    "silent_mutation",
    "missing_gradient",
    "unregistered_parameter",
    "replica_drift",
    "gradient_spike",
    "rank_stall",
)
