"""Norms and digests of gradients and weights, and their way to the host."""
