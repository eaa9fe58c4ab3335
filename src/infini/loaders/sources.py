"""Finds the model that a user names: a folder, a GGUF file, or either on the Hub.

A folder or a repository with safetensors is run from those, unless a tag asks for a GGUF file.
"""

import glob
import os
import re
from pathlib import Path

from infini.loaders import hub
from infini.loaders.files import ModelError, ModelFiles
from infini.loaders.gguf import GgufFile, shard_names
from infini.loaders.safetensors import shard_files

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_COMPANIONS = re.compile("mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-")
"""GGUF files that come with a model, and are none themselves."""
_TYPE = re.compile(r"[IT]?Q\d\w*|B?F16|FP?(16|32)|MXFP4\w*", re.IGNORECASE)
_OPTIONAL = (
    *("tokenizer_config.json", "chat_template.jinja"),
    *("generation_config.json", "quantize_config.json"),
)
"""The files that a model in safetensors may lack, with the most important first."""


def open_model(source: str) -> ModelFiles | GgufFile:
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        return _from_folder(source, None)
    if os.path.exists(path) or path.lower().endswith(".gguf"):
        return GgufFile(path)
    place, _, tag = source.rpartition(":")
    if os.path.isdir(os.path.expanduser(place)):
        return _from_folder(place, tag)
    try:
        if hub.ID.fullmatch(place):
            return _tagged_from_hub(place, tag)
        return _from_hub(source) if hub.ID.fullmatch(source) else ModelFiles(source)
    except hub.HubError as error:
        raise ModelError(str(error)) from None


def _from_folder(source: str, tag: str | None) -> ModelFiles | GgufFile:
    folder = Path(os.path.expanduser(source))
    names = _names_in(folder)
    if tag is None and not _has_only_gguf(names):
        return ModelFiles(source)
    return GgufFile(folder / _require(source, names, tag))


def _from_hub(id: str) -> ModelFiles | GgufFile:
    repository = hub.Repository(id)
    snapshots = repository.snapshots()
    has_safetensors = any(_has_safetensors(_names_in(each)) for each in snapshots)
    cached = None if has_safetensors else _cached(repository, None)
    best = max(snapshots, key=lambda each: _completeness(repository, each), default=None)
    is_runnable = best is not None and _is_runnable(best)
    names = []
    try:
        names = repository.names(is_cached=is_runnable or bool(cached))
        if _has_only_gguf(names):
            return _download(repository, names, None)
    except hub.HubError:
        if cached:
            return GgufFile(cached)
        if names:  # A mirror may serve files and list none, so only a failed download is fatal.
            raise
    if best:
        repository.fall_back_on(best, is_runnable)
    return ModelFiles(id, repository)


def _is_runnable(snapshot: Path) -> bool:
    try:
        files = ModelFiles(str(snapshot))
        return all(map(files.find, ["config.json", *shard_files(files)]))
    except ModelError:
        return False


def _completeness(repository: hub.Repository, snapshot: Path) -> list[bool]:
    """Returns a sort key for how complete a cached snapshot is. A run that ends early, or needs no
    chat template, leaves only some of a commit's files."""
    names = _names_in(snapshot)
    known = [name in names or repository.is_known_absent(name, snapshot.name) for name in _OPTIONAL]
    return [_is_runnable(snapshot), "tokenizer.json" in names, *known]


def _tagged_from_hub(id: str, tag: str) -> GgufFile:
    repository = hub.Repository(id)
    cached = _cached(repository, tag)
    try:
        return _download(repository, repository.names(is_cached=bool(cached)), tag)
    except hub.HubError:
        if cached:
            return GgufFile(cached)
        raise


def _cached(repository: hub.Repository, tag: str | None) -> Path | None:
    paths = {
        name: snapshot / name
        for snapshot in reversed(repository.snapshots())
        for name in _models(_names_in(snapshot))
        if all((snapshot / shard).exists() for shard in shard_names(name))
    }
    name = _choose(sorted(paths), tag)
    return paths[name] if name else None


def _download(repository: hub.Repository, names: list[str], tag: str | None) -> GgufFile:
    paths = []
    for name in shard_names(_require(repository.id, names, tag)):
        if not (path := repository.find(name)):
            raise ModelError(f"{repository.id}: {name}: there is no such file")
        paths.append(path)
    return GgufFile(paths[0])


def _names_in(folder: Path) -> list[str]:
    """Publishers give the shards of each type a folder, so this looks one level down."""
    return glob.glob("*", root_dir=folder) + glob.glob("*/*.gguf", root_dir=folder)


def _has_safetensors(names: list[str]) -> bool:
    return any(name.endswith(".safetensors") and "/" not in name for name in names)


def _has_only_gguf(names: list[str]) -> bool:
    """Whether the files hold a model in GGUF and none in safetensors. A config.json decides
    nothing, since many GGUF repositories have one too."""
    return not _has_safetensors(names) and bool(_models(names))


def _models(names: list[str]) -> list[str]:
    """The GGUF files that hold a model, with a split one under the name of its first shard."""
    return sorted(
        {
            next(shard_names(name))
            for name in names
            if name.endswith(".gguf") and not _COMPANIONS.search(os.path.basename(name))
        }
    )


def _choose(models: list[str], tag: str | None) -> str | None:
    """Picks a file as llama.cpp does. A tag is a whole part of the path, so F16 is not BF16."""
    for each in [tag] if tag else _DEFAULT_TAGS:
        pattern = re.compile(f"(^|[-./]){re.escape(each)}[-.]", re.IGNORECASE)
        if name := next(filter(pattern.search, models), None):
            return name
    return models[0] if models and not tag else None


def _require(source: str, names: list[str], tag: str | None) -> str:
    models = _models(names)
    if name := _choose(models, tag):
        return name
    if not models:
        raise ModelError(f"{source} has no GGUF model")
    tags = ", ".join(sorted(set(map(_tag, models))))
    raise ModelError(f"{source} has no GGUF file with the tag {tag}; it has {tags}")


def _tag(name: str) -> str:
    stem = re.sub(r"(-00001-of-\d{5})?\.gguf\Z", "", name)
    types = filter(_TYPE.fullmatch, reversed(re.split("[-./]", stem)))
    return next(types, os.path.basename(stem))
