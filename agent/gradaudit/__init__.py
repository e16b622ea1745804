"""Learn which rank, step and line broke a PyTorch job."""
