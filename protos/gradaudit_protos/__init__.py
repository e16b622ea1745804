"""The wire format: the only package that both the agent and the auditor import."""
