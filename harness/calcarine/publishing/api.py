"""`calcarine.publish`."""

from pathlib import Path

from calcarine.publishing.content import read_content
from calcarine.publishing.downloads import download_files
from calcarine.publishing.output import write_files
from calcarine.publishing.site import site_files


def publish(folder: str | Path = "results", *, out: str | Path, title: str = "Calcarine leaderboard") -> Path:
    """Write the site and its tables into `out`, and return the front page. The same results give the same bytes."""
    content = read_content(Path(folder).expanduser())
    downloads = download_files(content)
    site = Path(out).expanduser()
    write_files(site, downloads | site_files(content, downloads, title))
    return site / "index.html"
