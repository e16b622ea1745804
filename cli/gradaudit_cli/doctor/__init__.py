"""A real job with known faults, and what the audit of it must say."""
