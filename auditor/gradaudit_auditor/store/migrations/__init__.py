"""Alembic's scripts. `store.migrate` runs them as an auditor starts."""
