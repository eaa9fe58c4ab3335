"""The tensors in a folder's safetensors files."""

import json
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from infini.core import dtypes
from infini.core.dtypes import DType
from infini.loaders.files import ModelError, ModelFiles
from infini.models.weights import Array

FLOATS = ("F16", "BF16", "F32", "F64")
_DTYPES = {
    **dict(zip(FLOATS, dtypes.FLOATS, strict=True)),
    "F8_E4M3": dtypes.float8_e4m3fn,
    "I8": dtypes.int8,
    "I32": dtypes.int32,
    "I64": dtypes.int64,
}
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Tensor(NamedTuple):
    files: ModelFiles
    file: str
    name: str
    type: str
    shape: tuple[int, ...]
    offset: int
    values: Array | None = None
    """What another library has read from the file already."""

    @property
    def dtype(self) -> DType:
        return _DTYPES[self.type]

    def map(self) -> Array:
        """Mapped pages count as the process's memory until the array and its views are gone."""
        if self.values is not None:
            return self.values.reshape(self.shape or (1,))
        try:
            path = self.files.path(self.file)
            values = np.memmap(path, self.dtype.numpy, "r", self.offset, self.shape or (1,))
        except (OSError, ValueError) as error:
            raise self.error(f"is damaged or unreadable: {error}") from None
        return np.asarray(values)

    def error(self, problem: str) -> ModelError:
        return self.files.error(self.file, f"{self.name} {problem}")


def shard_files(files: ModelFiles) -> list[str]:
    if files.find(_SINGLE) or not files.find(_INDEX):
        return [_SINGLE]
    places = files.read_json(_INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(f, str) for f in places.values()):
        raise files.error(_INDEX, "'weight_map' needs to map tensors to file names")
    return sorted(set(places.values()))


class Safetensors:
    def __init__(self, files: ModelFiles, rename: Callable[[str], str]) -> None:
        """`rename` gives the one name under which a tensor is found, however a file spells it."""
        self.files = files
        self.unread: dict[str, Tensor] = {}
        for file in shard_files(files):
            for tensor in self._list(file):
                twin = self.unread.setdefault(rename(tensor.name), tensor)
                if twin is not tensor:
                    alias = "" if twin.name == tensor.name else f" under the name {twin.name}"
                    raise files.error(file, f"has {tensor.name}, as {twin.file} does{alias}")

    def take(
        self, name: str, types: Collection[str], shape: tuple[int, ...] | None = None
    ) -> Tensor:
        if name not in self.unread:
            raise self.files.error("config.json", f"calls for {name}, which the weights lack")
        tensor = self.unread.pop(name)
        if tensor.type not in types:
            raise tensor.error(f"needs the dtype {' or '.join(types)}, got {tensor.type}")
        if shape not in (None, tensor.shape):
            problem = f"of shape {shape}, but the weights have {tensor.shape}"
            raise self.files.error("config.json", f"calls for {tensor.name} {problem}")
        return tensor

    def drop_zeros(self, name: str) -> None:
        """Takes a tensor that is to be added, if it is there and would add nothing."""
        tensor = self.unread.get(name)
        if tensor and tensor.type in _DTYPES and not tensor.map().any():
            del self.unread[name]

    def _list(self, file: str) -> list[Tensor]:
        """The library checks the header against the file. It gives NumPy no float8 and copies
        whatever it reads, so we take the offsets from the header and map the data ourselves."""
        path = self.files.path(file)
        try:
            with safe_open(path, "numpy") as checked, path.open("rb") as stream:
                length = int.from_bytes(stream.read(8), "little")
                header = json.loads(stream.read(length))
                entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118
            return [
                Tensor(
                    self.files,
                    file,
                    name,
                    entry["dtype"],
                    tuple(entry["shape"]),
                    8 + length + entry["data_offsets"][0],
                )
                for name, entry in entries.items()
            ]
        except (SafetensorError, OSError, ValueError, TypeError, RecursionError) as error:
            raise self.files.error(file, f"is damaged or unreadable: {error}") from None
