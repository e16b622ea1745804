"""Getting into a process: at launch, by hand, and with the first model."""
