"""A model's repository on the Hugging Face Hub, and what the local cache holds of it."""

import glob
import os
import re
import time
from pathlib import Path

ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TIMEOUT_SECONDS = 30
_TIMEOUT_SECONDS_IF_CACHED = 3


class HubError(Exception):
    """The message is for the user, and names the repository."""


class Repository:
    """Its main branch. `huggingface_hub` sees to commits, retries and the cache."""

    def __init__(self, id: str) -> None:
        self.id = id
        self._paths: dict[str, Path | None] = {}
        self._outage: BaseException | None = None
        """Why the Hub could not be reached. Only the cache is then used."""

    def snapshots(self) -> list[Path]:
        """The cache's folders of its commits, newest first. Each may hold only some files."""
        from huggingface_hub.constants import HF_HUB_CACHE

        folder = os.path.join(HF_HUB_CACHE, f"models--{self.id.replace('/', '--')}", "snapshots")
        snapshots = map(Path, glob.glob(os.path.join(glob.escape(folder), "*", "")))
        return sorted(snapshots, key=os.path.getmtime, reverse=True)

    def names(self, is_cached: bool, may_retry: bool = True) -> list[str]:
        """Asks the Hub for the paths of all its files, and gives up soon if the model is cached."""
        import huggingface_hub as hub

        timeout = _TIMEOUT_SECONDS_IF_CACHED if is_cached else _TIMEOUT_SECONDS
        try:
            info = hub.model_info(self.id, timeout=timeout)
        except Exception as error:  # Each HTTP library that the Hub's client may use has its own.
            status = _http_status(error)
            if status == 429 and may_retry:  # The client retries downloads only.
                time.sleep(1)
                return self.names(is_cached, may_retry=False)
            is_unanswered = status is None and not isinstance(error, ValueError)
            if is_unanswered or (is_cached and (status or 0) >= 500):
                # The client would retry each file that the model lacks for 23 s or more.
                self._outage = error
            raise self._failure("its files cannot be listed", error) from None
        names = (str(file.rfilename) for file in info.siblings or ())
        return [name for name in names if not {"", ".."} & set(name.split("/"))]

    def find(self, name: str) -> Path | None:
        """`None` for a file that the model lacks, or during an outage one that the cache lacks."""
        if name not in self._paths:
            self._paths[name] = self._download(name)
        return self._paths[name]

    def doubt(self, name: str) -> str | None:
        """Why a file that was not found may exist all the same."""
        if self._outage is None or self._is_known_absent(name):
            return None
        return f"cannot be downloaded: {self._outage}"

    def _download(self, name: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        is_offline = self._outage is not None
        try:
            return Path(hub.hf_hub_download(self.id, name, local_files_only=is_offline))
        except Exception as error:
            # A mirror may answer with a bare 404, where the Hub says what is missing.
            wider = errors.RepositoryNotFoundError, errors.RevisionNotFoundError
            is_absent = _http_status(error) == 404 and not isinstance(error, wider)
            if is_absent or is_offline or self._is_known_absent(name):
                return None
            raise self._failure(f"{name}: cannot be downloaded", error) from None

    def _is_known_absent(self, name: str) -> bool:
        import huggingface_hub as hub

        try:
            cached = hub.try_to_load_from_cache(self.id, name)
        except (OSError, ValueError):  # The cache is unreadable, or the id is not a valid one.
            return False
        return cached is not None and not isinstance(cached, str)

    def _failure(self, problem: str, error: Exception) -> HubError:
        from huggingface_hub import constants, errors

        if isinstance(error, errors.GatedRepoError):
            remedy = f"accept its licence at {constants.ENDPOINT}/{self.id}"
            return HubError(f"{self.id} is gated: {remedy}, and run `hf auth login`")
        if (status := _http_status(error)) in (401, 403, 404):
            problem = "is neither a folder nor an open model on the Hub"
            hint = "a private one needs `hf auth login`"
            return HubError(f"{self.id} {problem} (status {status}); {hint}")
        return HubError(f"{self.id}: {problem}: {error.__cause__ or error}")


def _http_status(error: BaseException | None) -> int | None:
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)
