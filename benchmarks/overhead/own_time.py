"""A clock that runs only while a rank's training thread is in the agent."""

import sys
import time


class OwnTime:
    """The agent's work in a step goes through one function, and DDP's hook makes one more pass."""

    def __init__(self):
        from gradaudit.backends.base import averaging
        from gradaudit.hooks import route
        from gradaudit.ranks import collectives

        self.seconds, self._inside = 0.0, False
        handle, timed = route.handle, self._timed(route.handle)
        for name, module in list(sys.modules.items()):
            if name.startswith("gradaudit.") and vars(module).get("handle") is handle:
                module.handle = timed
        averaging.Averaging.scale = self._timed(averaging.Averaging.scale)
        collectives.Collectives._note = self._timed(collectives.Collectives._note)

    def _timed(self, function):
        def timed(*args):
            if self._inside:
                return function(*args)
            self._inside, began = True, time.perf_counter()
            try:
                return function(*args)
            finally:
                self.seconds += time.perf_counter() - began
                self._inside = False

        return timed
