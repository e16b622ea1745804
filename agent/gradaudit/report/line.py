"""The connection on which a rank's reports leave it: to its wrapper, or straight to an auditor."""

from abc import ABC, abstractmethod

from gradaudit_protos.v1.ingest_pb2 import Bundle, Receipt


class Line(ABC):
    """For the reporter's thread. No method blocks, whatever the other end does."""

    def __init__(self) -> None:
        self.ended = False
        # Why the other end would not have it, where trying again is unlikely to help.
        self.refusal = ""
        # The latest answer.
        self.receipt = Receipt(auditor_away=True)

    @property
    @abstractmethod
    def backlog(self) -> int:
        """How many bundles have yet to leave this process."""

    @abstractmethod
    def send(self, bundle: Bundle) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
