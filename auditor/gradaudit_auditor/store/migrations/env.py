"""Alembic runs this file, on the connection and in the transaction that `migrate` gives it."""

from alembic import context

from gradaudit_auditor.store import schema

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=schema.metadata,
    version_table=schema.VERSION_TABLE,
    transactional_ddl=True,
)
context.run_migrations()
