"""How `--on-nonfinite` ends a job."""

STOPPED_STATUS = 86


class TrainingStopped(SystemExit):
    """Leaves `backward()` on every rank. It is a `SystemExit`, so `except Exception` lets it by."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(STOPPED_STATUS)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason
