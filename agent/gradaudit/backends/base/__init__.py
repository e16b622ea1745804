"""What several back ends are built from."""
