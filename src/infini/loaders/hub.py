"""A model's repository on the Hugging Face Hub, and what the local cache holds of it."""

import contextlib
import glob
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TIMEOUT_SECONDS = 30
_TIMEOUT_SECONDS_IF_CACHED = 3
_T = TypeVar("_T")


class HubError(Exception):
    """The message is for the user, and names the repository."""


class Repository:
    """One commit of a repository's main branch. `huggingface_hub` handles retries and the cache."""

    def __init__(self, id: str) -> None:
        from huggingface_hub.constants import HF_HUB_CACHE

        self.id = id
        self._cache = Path(HF_HUB_CACHE, f"models--{id.replace('/', '--')}")
        self._commit: str | None = None
        """The commit that every file comes from. If it is not known, the first download sets it."""
        self._listed_commit: str | None = None
        self._listed: list[str] | None = None
        self._paths: dict[str, Path | None] = {}
        self._outage: BaseException | None = None
        """Why the Hub could not be reached. Only the cache is then used."""

    def snapshots(self) -> list[Path]:
        """Returns the cached snapshots, main's first and then newest first. Each may lack files."""
        folders = glob.glob(os.path.join(glob.escape(str(self._cache)), "snapshots", "*", ""))
        snapshots, main = map(Path, folders), self._cached_main()
        return sorted(snapshots, key=lambda s: (s.name == main, s.stat().st_mtime), reverse=True)

    def names(self, is_cached: bool) -> list[str]:
        """Asks the Hub for the paths of all its files, and gives up soon if the model is cached."""
        import huggingface_hub as hub

        timeout = _TIMEOUT_SECONDS_IF_CACHED if is_cached else _TIMEOUT_SECONDS
        try:
            info = _retrying_one_429(lambda: hub.model_info(self.id, timeout=timeout))
        # Each HTTP library that the Hub's client may use has its own exception types.
        except Exception as error:
            status = _http_status(error)
            is_unanswered = status is None and not isinstance(error, ValueError)
            if is_unanswered or (is_cached and (status == 429 or (status or 0) >= 500)):
                # The client would retry each file that the cache lacks for 23 s or more.
                self._outage = error
            raise self._failure("its files cannot be listed", error) from None
        listed = (str(file.rfilename) for file in info.siblings or ())
        names = [name for name in listed if not {"", ".."} & set(name.split("/"))]
        self._listed_commit, self._listed = info.sha, names or None
        if any(snapshot.name == info.sha for snapshot in self.snapshots()):
            self._commit = info.sha
        return names

    def fall_back_on(self, snapshot: Path, is_runnable: bool) -> None:
        """Settles whether the load uses this snapshot, since it cannot change commits midway."""
        if not self._outage and snapshot.name != (self._listed_commit or self._cached_main()):
            try:
                # A forced download neither retries for long nor quietly takes the cached file.
                _retrying_one_429(lambda: self._fetch("config.json", None, is_forced=True))
            except Exception as error:
                if is_runnable and not _is_absent(error):
                    self._outage = error.__cause__ or error
        if self._outage:
            self._commit, self._listed = snapshot.name, None

    def find(self, name: str) -> Path | None:
        """Returns the file's local path, downloading it if needed. Returns `None` for a file that
        the model lacks or, during an outage, that the cache lacks."""
        if name not in self._paths:
            self._paths[name] = self._download(name)
        return self._paths[name]

    def doubt(self, name: str) -> str | None:
        """Returns why a file that was not found may still exist, or else `None`."""
        if self._outage is None or self.is_known_absent(name, self._commit):
            return None
        return f"cannot be downloaded: {self._outage}"

    def is_known_absent(self, name: str, commit: str | None) -> bool:
        """Whether the cache records that the commit lacks this file. The Hub's client notes each
        404, and keeps the list of files when it downloads a snapshot."""
        if commit is None:
            return False
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            tree = json.loads((self._cache / "trees" / f"{commit}.json").read_bytes())
            if tree["format_version"] == 1:
                return name not in tree["files"]
        return os.path.isfile(self._cache / ".no_exist" / commit / name)

    def _download(self, name: str) -> Path | None:
        if self._listed and name not in self._listed:
            self._note_absence(name)
            return None
        if not self._listed and self.is_known_absent(name, self._commit):
            return None
        try:
            return self._fetch(name, self._commit)
        except Exception as error:
            if self._outage or (_is_absent(error) and not self._listed):
                return None
            raise self._failure(f"{name}: cannot be downloaded", error) from None

    def _fetch(self, name: str, commit: str | None, is_forced: bool = False) -> Path:
        import huggingface_hub as hub

        found = hub.hf_hub_download(
            self.id,
            name,
            revision=commit,
            force_download=is_forced,
            local_files_only=self._outage is not None,
        )
        self._commit = Path(found).parents[name.count("/")].name
        if self._commit != self._listed_commit:
            self._listed = None
        return Path(found)

    def _note_absence(self, name: str) -> None:
        """Leaves the mark that the client leaves after a 404, for a later start with no network."""
        if self._commit:
            mark = self._cache / ".no_exist" / self._commit / name
            with contextlib.suppress(OSError):  # The cache may be read-only.
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def _cached_main(self) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            return (self._cache / "refs" / "main").read_text()
        return None

    def _failure(self, problem: str, error: Exception) -> HubError:
        from huggingface_hub import constants, errors

        if isinstance(error, errors.GatedRepoError):
            remedy = f"accept its licence at {constants.ENDPOINT}/{self.id}"
            return HubError(f"{self.id} is gated: {remedy}, and run `hf auth login`")
        if (status := _http_status(error)) in (401, 403) or (status == 404 and not self._commit):
            problem = "is neither a folder nor an open model on the Hub"
            hint = "a private one needs `hf auth login`"
            return HubError(f"{self.id} {problem} (status {status}); {hint}")
        return HubError(f"{self.id}: {problem}: {error.__cause__ or error}")


def _retrying_one_429(request: Callable[[], _T]) -> _T:
    """Retries once after HTTP status 429, for the requests that the client does not retry."""
    try:
        return request()
    except Exception as error:
        if _http_status(error) != 429:
            raise
    time.sleep(1)
    return request()


def _is_absent(error: Exception) -> bool:
    """Whether the error means that the file is missing, and not its repository or revision. A
    mirror may answer with a bare 404, whereas the Hub says what is missing."""
    from huggingface_hub import errors

    wider = errors.RepositoryNotFoundError, errors.RevisionNotFoundError
    return _http_status(error) == 404 and not isinstance(error, wider)


def _http_status(error: BaseException | None) -> int | None:
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)
