"""Checksummed files, from the mirror or the network."""

import os
from dataclasses import dataclass
from pathlib import Path

from calcarine.disk import home, writing
from calcarine.errors import DataError, UnavailableError

CONNECT_AND_READ_SECONDS = (4, 60)


def downloads_folder() -> Path:
    return home() / "downloads"


@dataclass(frozen=True)
class RemoteFile:
    """A public file. `name` is its path below the mirror; `checksum` is a SHA-256, or `sha1:...`."""

    name: str
    url: str
    checksum: str
    licence: str = ""

    def fetch(self) -> Path:
        """The verified local copy, downloaded first if need be."""
        import pooch
        import requests

        mirror = os.environ.get("CALCARINE_MIRROR")
        if mirror and (mirrored := Path(mirror).expanduser() / self.name).is_file():
            if not pooch.hashes.hash_matches(mirrored, self.checksum):
                raise DataError(f"{mirrored} fails its checksum. Replace it with {self.url}")
            return mirrored

        target = downloads_folder() / self.name
        remedy = f"Save {self.url} as {self.name} in a folder, and set CALCARINE_MIRROR to that folder."
        if mirror:
            remedy = f"It is not in the mirror {mirror} either. {remedy}"
        pooch.get_logger().setLevel("WARNING")
        downloader = pooch.HTTPDownloader(timeout=CONNECT_AND_READ_SECONDS, chunk_size=2**20)
        with writing(target):
            try:
                pooch.retrieve(self.url, self.checksum, target.name, target.parent, downloader=downloader)
            except requests.RequestException as error:
                raise UnavailableError(f"{self.name} {_why_not(error)}. {remedy}") from error
            except ValueError as error:
                raise DataError(f"The download of {self.name} fails its checksum. {remedy}") from error
        return target


def _why_not(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403):
        return f"is restricted (HTTP {status}), so it needs a local copy"
    return f"could not be downloaded ({f'HTTP {status}' if status else 'no connection'})"
