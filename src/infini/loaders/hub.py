"""A model's repository on the Hugging Face Hub, and what the local cache holds of it."""

import glob
import os
import re
from pathlib import Path

ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TIMEOUT_SECONDS = 10


class HubError(Exception):
    """The message is for the user, and names the repository."""


class Repository:
    """All its files come from one commit: that of the first request."""

    def __init__(self, id: str) -> None:
        self.id = id
        self._revision: str | None = None

    def snapshots(self) -> list[Path]:
        """The cache's folders of its commits, newest first. Each may hold only some files."""
        from huggingface_hub.constants import HF_HUB_CACHE

        folder = os.path.join(HF_HUB_CACHE, f"models--{self.id.replace('/', '--')}", "snapshots")
        snapshots = map(Path, glob.glob(os.path.join(glob.escape(folder), "*", "")))
        return sorted(snapshots, key=os.path.getmtime, reverse=True)

    def names(self) -> list[str]:
        """Asks the Hub for the paths of all its files."""
        import huggingface_hub as hub

        try:
            info = hub.model_info(self.id, timeout=_TIMEOUT_SECONDS)
        except Exception as error:
            raise self._failure("its files cannot be listed", error) from None
        self._revision = info.sha
        names = (str(file.rfilename) for file in info.siblings or ())
        return [name for name in names if not {"", ".."} & set(name.split("/"))]

    def find(self, name: str, may_download: bool = True) -> Path | None:
        import huggingface_hub as hub

        try:
            found = hub.try_to_load_from_cache(self.id, name, revision=self._revision)
            if not found and not may_download:
                return None
            if not found and not self._revision:
                # With no network this fails at once, where a download would retry for long.
                hub.get_hf_file_metadata(hub.hf_hub_url(self.id, name))
            found = found or hub.hf_hub_download(self.id, name, revision=self._revision)
        except Exception as error:  # Each HTTP library that the Hub's client may use has its own.
            if _http_status(error) == 404 and self._revision:
                return None
            raise self._failure(f"{name}: cannot be downloaded", error) from None
        if not isinstance(found, str):  # The cache remembers that the model has no such file.
            return None
        self._revision = Path(found).parents[name.count("/")].name
        return Path(found)

    def _failure(self, problem: str, error: Exception) -> HubError:
        if (status := _http_status(error)) in (401, 403, 404):
            problem = "is neither a folder nor an open model on the Hub"
            hint = "a gated or private one needs `hf auth login`"
            return HubError(f"{self.id} {problem} (status {status}); {hint}")
        return HubError(f"{self.id}: {problem}: {error.__cause__ or error}")


def _http_status(error: BaseException | None) -> int | None:
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)
