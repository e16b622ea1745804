"""`gradaudit clean`: what `--dir` holds, and freeing it."""
