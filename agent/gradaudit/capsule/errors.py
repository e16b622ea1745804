"""Why a capsule gives no verdict."""


class CapsuleError(Exception):
    """The capsule, or the step in it, cannot be used."""


class NotInCapsule(CapsuleError):
    """The step needs something that the capsule lacks. The user's code is not at fault."""
