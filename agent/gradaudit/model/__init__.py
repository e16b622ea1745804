"""The audited model: its names, its steps, and what a back end must say of it."""
