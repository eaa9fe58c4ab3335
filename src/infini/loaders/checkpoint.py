"""What the assembly of a model's weights asks of a file format."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from infini.core.dtypes import DType
from infini.formats.packed import PANEL, PackedWeight
from infini.loaders.files import ModelError
from infini.models.weights import Array

_PIECE_ELEMENTS = 1 << 22


class Name(NamedTuple):
    """A tensor's place in the model. Each file format has its own spelling of it."""

    role: str
    layer: int | None = None
    kind: str = "weight"
    """Or "bias"."""


class Floats(NamedTuple):
    """A tensor of floats that is still in its file."""

    shape: tuple[int, ...]
    dtype: DType
    pieces: Callable[[], Iterator[tuple[slice, Array]]]
    """Gives the rows of each of `row_pieces(shape)`."""
    error: Callable[[str], ModelError]
    """Puts the names of the file and the tensor before a problem."""


class Quantized(NamedTuple):
    """A quantised matrix that is still in its file."""

    shape: tuple[int, ...]
    format: str
    order: Array | None
    write: Callable[[PackedWeight], None]


class Checkpoint(Protocol):
    def take(self, name: Name, shape: tuple[int, ...]) -> Floats | Quantized:
        """Checks that the tensor is there, with this shape. Only a matrix may be quantised."""

    def refuse_the_rest(self) -> None:
        """Raises if a tensor that would change the result was not taken."""


def row_pieces(shape: tuple[int, ...]) -> Iterator[slice]:
    """Runs of whole panels, small enough that a copy of one adds little to the peak of memory."""
    columns = shape[1] if len(shape) > 1 else 1
    step = max(_PIECE_ELEMENTS // columns // PANEL, 1) * PANEL
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))
