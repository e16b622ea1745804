"""Takes batches from ranks: checks them, keeps what they say, and commits it."""
