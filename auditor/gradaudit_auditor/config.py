"""An auditor's settings and limits."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    """What one auditor accepts. Anything beyond is refused with RESOURCE_EXHAUSTED."""

    message_bytes: int = 4 << 20
    # Connected ranks over all runs, and the world size of any one of them.
    ranks: int = 32_768
    # Runs that are reporting at one time.
    runs: int = 256
    attempts_per_run: int = 1_000
    models_per_attempt: int = 4_096
    # The findings of one attempt, each counted with 400 bytes more than its size.
    finding_bytes: int = 512 << 20
    # A run may send `rate_per_run` batches a second and `rate_per_rank` more for each connected
    # rank, up to `max_rate`. Every 4 kB of a batch counts as one more.
    rate_per_run: float = 500
    rate_per_rank: float = 4
    max_rate: float = 5_000
    # How much of its unused rate a run may save up.
    burst_seconds: float = 20


@dataclass(frozen=True, kw_only=True, slots=True)
class ServerConfig:
    """Addresses are HOST:PORT, where port 0 picks a free one."""

    # A SQLite file or a `postgresql://` URL, which may hold a password.
    db: str = field(repr=False)
    listen: str = "127.0.0.1:0"
    metrics: str | None = None
    # PEM files.
    tls_cert: str | None = None
    tls_key: str | None = None
    report_token: str = field(default="", repr=False)
    read_token: str = field(default="", repr=False)
    # Allow listening off loopback without TLS and both tokens.
    insecure: bool = False
    # Runs are deleted this long after their last report. 0 keeps them for ever.
    retention_days: float = 30
    # Where people reach `gradaudit ui`, ending in a slash. Alerts then link to its pages.
    ui_url: str = ""
    limits: Limits = field(default_factory=Limits)
