"""Turning what an auditor answers into text for people."""
