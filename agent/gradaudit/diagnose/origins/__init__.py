"""Finding, in a replay, the operation that made a non-finite value."""
