"""The address of an incident's page in `gradaudit ui`, for all that links to it."""

from urllib.parse import quote


def incident_page(id: str) -> str:
    """From the root of the pages."""
    return f"incidents/{quote(id, safe='')}"
