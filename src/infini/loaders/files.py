"""The files of a model, from a folder or from the Hugging Face Hub. None of them is trusted."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from infini.loaders import hub

MAX_TEXT_MIB = 128
"""The size limit for a text file, which is several times the size of the largest tokenizers."""
DEFAULT_TEMPLATE = "additional_chat_templates/default.jinja"
"""The only file that is read from a subfolder."""


class ModelError(Exception):
    """Raised for a model that cannot be run. The message is one line of printable characters."""

    def __init__(self, message: str) -> None:
        line = " ".join(message[:2000].split())
        super().__init__("".join(c if c.isprintable() else "?" for c in line))


class ModelFiles:
    """The files of one model. Each is downloaded when first needed, so an unsupported model is
    refused early."""

    def __init__(self, source: str, repository: hub.Repository | None = None) -> None:
        self.source = source
        self._folder = Path(os.path.realpath(os.path.expanduser(source)))
        is_local = bool(source) and os.path.isdir(self._folder)
        if not is_local and not hub.ID.fullmatch(source):
            raise ModelError(f"{source} is neither a folder nor a model id like 'owner/name'")
        self._repository = None if is_local else repository or hub.Repository(source)

    def error(self, name: str, problem: object) -> ModelError:
        return ModelError(f"{self.source}: {name}: {problem}")

    def find(self, name: str) -> Path | None:
        if name != DEFAULT_TEMPLATE and (Path(name).name != name or name == ".." or "\0" in name):
            raise self.error(repr(name), "needs to be a file in the model's own folder")
        if self._repository:
            try:
                return self._repository.find(name)
            except hub.HubError as error:
                raise ModelError(str(error)) from None
        if not os.path.isfile(self._folder / name):
            return None
        path = (self._folder / name).resolve()
        if not any(map(path.is_relative_to, _places(self._folder))):
            raise self.error(name, f"is a link that leaves the model's folder, for {path}")
        return path

    def path(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise self.error(name, self.doubt(name) or "there is no such file")

    def doubt(self, name: str) -> str | None:
        """Returns why a file that was not found may still exist, or else `None`."""
        return self._repository.doubt(name) if self._repository else None

    def warn_if_in_doubt(self, name: str, consequence: str) -> None:
        if not self.find(name) and (doubt := self.doubt(name)):
            problem = f"{doubt}; going on with {consequence}"
            warnings.warn(str(self.error(name, problem)), stacklevel=2)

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


def _places(folder: Path) -> list[Path]:
    """Returns the folders into which a model's files may resolve. The files of a snapshot in the
    Hub's cache are symbolic links into a `blobs` folder."""
    snapshots = [parent for parent in folder.parents if parent.name == "snapshots"]
    return [folder, *(owner / "blobs" for each in snapshots for owner in each.parents[:2])]
