"""Explaining a fault: replaying its step, and finding its origin and its rows."""
