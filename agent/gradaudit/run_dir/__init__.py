"""The files that a run keeps under `--dir`, and those that it shares with its wrapper."""
