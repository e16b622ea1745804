"""`run` and `exec`: everything that happens around a job."""
