"""The errors that a command reports in one line."""

USAGE_STATUS = 2


class Failure(Exception):
    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class NoStoreError(Failure):
    """No job has run in this folder yet."""
