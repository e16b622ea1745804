"""Carries the reports of a node's ranks to their auditor, on one stream for each run."""
