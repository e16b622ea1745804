"""The user's code: what it was at the fault, where it is now, and what has been edited since."""
