"""Getting findings and progress to the auditor. Nothing here imports torch."""
