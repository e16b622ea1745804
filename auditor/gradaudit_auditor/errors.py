"""The one exception that callers of this package need to handle."""


class AuditorError(Exception):
    """Something the user can put right. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


class NotFoundError(AuditorError):
    """No incident has this id."""


class BadRequestError(AuditorError):
    """A query or a report is malformed, and sending it again will not help."""


class RefusedError(AuditorError):
    """The auditor answers, and does not accept the token."""


class LimitError(AuditorError):
    """A report would exceed one of the auditor's limits."""

    def __init__(self, limit: str, message: str) -> None:
        super().__init__(message)
        self.limit = limit
