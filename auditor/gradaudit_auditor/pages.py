"""Addresses of the pages of `gradaudit ui`, from their root, for all that links to them."""

from urllib.parse import quote, urlencode


def incident_page(id: str) -> str:
    return f"incidents/{quote(id, safe='')}"


def page(path: str, **parameters: object) -> str:
    """Parameters that are None are left out."""
    given = {name: str(value) for name, value in parameters.items() if value is not None}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path
