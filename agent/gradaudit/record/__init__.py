"""What a step leaves behind, so that it can be run again."""
