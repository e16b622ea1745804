"""What every detector is built from."""
