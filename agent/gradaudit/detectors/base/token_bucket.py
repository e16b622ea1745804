"""A bound on how often something slow may happen."""


class TokenBucket:
    """A token bucket that counts in rounds, so that all ranks of a group decide alike."""

    def __init__(self, burst: int, rounds_per_token: int) -> None:
        self._burst = burst
        self._rounds_per_token = rounds_per_token
        self._tokens = float(burst)
        self._round = 0

    def take(self, round_now: int) -> bool:
        earned = max(0, round_now - self._round) / self._rounds_per_token
        self._tokens, self._round = min(self._burst, self._tokens + earned), round_now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True
