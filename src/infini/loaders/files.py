"""The files of a model, from a folder or from the Hugging Face Hub. None of them is trusted."""

import json
import os
import re
from pathlib import Path
from typing import Any

MAX_TEXT_MIB = 128
"""Several times the largest tokenizers."""


class ModelError(Exception):
    """A model that cannot be run. The message is one line, with no control characters."""

    def __init__(self, message: str) -> None:
        line = " ".join(message[:2000].split())
        super().__init__("".join(c if c.isprintable() else "?" for c in line))


class ModelFiles:
    """Downloads each file when it is first asked for, so a model that we lack is refused early."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._folder = Path(os.path.realpath(os.path.expanduser(source)))
        self._is_local = bool(source) and os.path.isdir(self._folder)
        self._revision: str | None = None
        if not self._is_local and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
            raise ModelError(f"{source} is neither a folder nor a model id like 'owner/name'")

    def error(self, name: str, problem: object) -> ModelError:
        return ModelError(f"{self.source}: {name}: {problem}")

    def find(self, name: str, may_download: bool = True) -> Path | None:
        if Path(name).name != name or name == ".." or "\0" in name:
            raise self.error(repr(name), "needs to be a file in the model's own folder")
        if not self._is_local:
            return self._from_hub(name, may_download)
        if not os.path.isfile(self._folder / name):
            return None
        path = (self._folder / name).resolve()
        if not any(map(path.is_relative_to, _places(self._folder))):
            raise self.error(name, f"is a link that leaves the model's folder, for {path}")
        return path

    def path(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise self.error(name, "there is no such file")

    def read_text(self, name: str) -> str:
        path = self.path(name)
        try:
            if path.stat().st_size > MAX_TEXT_MIB << 20:
                raise self.error(name, f"is larger than the limit of {MAX_TEXT_MIB} MiB")
            data = path.read_bytes()
            return data.decode(json.detect_encoding(data))
        except (OSError, ValueError) as error:
            raise self.error(name, f"cannot be read: {error}") from None

    def read_json(self, name: str, required: bool = True) -> dict[str, Any]:
        try:
            document = json.loads(self.read_text(name)) if required or self.find(name) else {}
        except (ValueError, RecursionError) as error:
            raise self.error(name, f"cannot be read: {error}") from None
        if not isinstance(document, dict):
            raise self.error(name, "needs to hold a JSON object")
        return document

    def _from_hub(self, name: str, may_download: bool) -> Path | None:
        import huggingface_hub as hub

        try:
            found = hub.try_to_load_from_cache(self.source, name, revision=self._revision)
            if not found and not may_download:
                return None
            if not found and not self._revision:
                # With no network this fails at once, where a download would retry for long.
                hub.get_hf_file_metadata(hub.hf_hub_url(self.source, name))
            found = found or hub.hf_hub_download(self.source, name, revision=self._revision)
        except Exception as error:  # Each HTTP library that the Hub's client may use has its own.
            status = _http_status(error)
            if status == 404 and self._revision:
                return None
            if status in (401, 403, 404):
                problem = "is neither a folder nor an open model on the Hub"
                hint = "a gated or private one needs `hf auth login`"
                raise ModelError(f"{self.source} {problem} (status {status}); {hint}") from None
            raise self.error(name, f"cannot be downloaded: {error.__cause__ or error}") from None
        if not isinstance(found, str):  # The cache remembers that the model has no such file.
            return None
        self._revision = Path(found).parent.name  # All files then come from one commit.
        return Path(found)


def _places(folder: Path) -> list[Path]:
    """Where a folder's files may lie. Those of a snapshot in the Hub's cache are links to blobs."""
    if folder.parent.name != "snapshots":
        return [folder]
    return [folder, *(parent / "blobs" for parent in folder.parents[1:3])]


def _http_status(error: BaseException | None) -> int | None:
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)
