"""A failed step in one file, and running it again with no cluster."""
