"""What runs on every step: checks of gradients and weights, and a light record."""
