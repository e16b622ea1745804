"""What runs on a fault, in the step that failed."""
