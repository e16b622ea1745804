"""Keeping a replay from changing anything that the script, a thread or a handler can reach."""
