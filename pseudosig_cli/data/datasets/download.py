"""Downloading the files of a named set into the cache directory."""

from dataclasses import dataclass
from pathlib import Path

from pseudosig_cli import events, filesystem
from pseudosig_cli.errors import PseudosigError


@dataclass(frozen=True)
class Download:
    name: str
    url: str
    sha256: str | None = None

    def fetch(self, remedy: str) -> Path:
        """Return the cached file, downloading it if necessary. `remedy` completes the error message."""
        import pooch

        def download_nonempty(url: str, path: str, registry: object) -> None:
            pooch.HTTPDownloader()(url, path, registry)
            if not Path(path).stat().st_size:  # figshare can respond to scripts with an empty HTTP 202
                raise ValueError("the response was empty")

        directory = filesystem.get_cache_directory() / "downloads"
        pooch.get_logger().disabled = True
        events.emit_event(events.MessageEvent(f"Fetching {self.name} from {self.url}"))
        try:
            return Path(pooch.retrieve(self.url, self.sha256, self.name, directory, downloader=download_nonempty))
        except (OSError, ValueError) as error:  # pooch raises ValueError for a checksum mismatch
            raise self.build_error(str(error), remedy) from error

    def build_error(self, cause: str, remedy: str) -> PseudosigError:
        return PseudosigError(
            f"Could not download {self.name} ({cause}). Fetch {self.url} yourself, save it as {self.name} and {remedy}"
        )
