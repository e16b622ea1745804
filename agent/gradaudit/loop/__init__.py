"""Following the training loop, and telling back ends, detectors and the policy in turn."""
