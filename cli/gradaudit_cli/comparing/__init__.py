"""Compares two runs, for `gradaudit diff` and for its page. It needs neither torch nor NumPy."""
