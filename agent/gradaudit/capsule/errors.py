"""The statuses of a replay, and why a capsule gives no verdict."""

REPRODUCED, GONE, CANNOT_REPLAY = 0, 3, 4

# Marks such a lack in the text of an error that has passed through the user's code.
CANNOT_HOLD = "the capsule cannot hold"


class CapsuleError(Exception):
    """The capsule, or the step in it, cannot be used."""


class NotInCapsule(CapsuleError):
    """The step needs something that the capsule lacks. The user's code is not at fault."""
