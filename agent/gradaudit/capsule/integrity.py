"""Whether a capsule's file is whole. It needs no torch, which loads a flipped bit unnoticed."""

import zipfile
import zlib
from pathlib import Path

_CHUNK_BYTES = 1 << 20


def damage_in(path: Path) -> str:
    """What is wrong with it, or an empty string. Raises `OSError` if it cannot be opened."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                    return "it is a zip file of something else"
                # A script can tell torch to write no checksums.
                for member in (each for each in archive.infolist() if each.CRC):
                    with archive.open(member) as data:
                        while data.read(_CHUNK_BYTES):
                            pass
        except zipfile.BadZipFile as error:
            return (
                "a checksum does not match" if "CRC" in str(error) else "it is cut short or garbled"
            )
        except (EOFError, OSError, ValueError, RuntimeError, zlib.error):
            return "it is cut short or garbled"
    return ""
