"""The `gradaudit` command: the only package that knows both the agent and the auditor."""
