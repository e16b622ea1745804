"""The CPU, made to look like an accelerator that the host is always far ahead of.

A copy to the host holds NaN until its event has been waited for, so reading one early shows.
"""

import pytest
import torch

from gradaudit.measure import transfer
from gradaudit.torch_internals.engine import next_node_number


class SlowDevice:
    def __init__(self, monkeypatch):
        # Waits with no forward queued behind them, after which a real device would stand idle.
        self.idle_waits = 0
        # An event has happened by its so-manieth query. With None, it happens only in a wait.
        self.queries_needed = None
        self.has_hung = False
        self.peak_bytes = 1 << 40
        monkeypatch.setattr(transfer, "HOSTS", frozenset())
        monkeypatch.setattr(transfer, "ASYNCHRONOUS", frozenset({"cpu"}))
        monkeypatch.setattr(transfer, "start_copy", self._start_copy)
        monkeypatch.setattr(transfer, "peak_memory", lambda device: self.peak_bytes)

    def _start_copy(self, tensor):
        event = _Event(self, tensor.clone())
        return event.on_host, event


class _Event:
    # With no wait in between, a device finishes by itself after so many queries.
    _PATIENCE = 50

    def __init__(self, device, values):
        self._device, self._values, self._queries = device, values, 0
        self._recorded_at = next_node_number()
        self.on_host = torch.empty_like(values)
        self.on_host.view(torch.uint8).fill_(255)

    def query(self):
        self._queries += 1
        needed = self._device.queries_needed or self._PATIENCE
        if self._queries >= needed and not self._device.has_hung:
            self._happen()
        return self._values is None

    def synchronize(self):
        assert not self._device.has_hung, "this wait would never end"
        if self._values is not None:
            self._device.idle_waits += next_node_number() == self._recorded_at
            self._happen()

    def _happen(self):
        if self._values is not None:
            self.on_host.copy_(self._values)
            self._values = None


def install():
    """For a script, which keeps it until it ends."""
    return SlowDevice(pytest.MonkeyPatch())
