"""Spares each Python process of `make test` the full garbage collections over torch's modules.

Those made while importing torch and at exit are nearly half of what a short job costs.
Young objects are collected as usual, and `make test-slow` runs its jobs without this.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
