"""What the assembly of a model's weights asks of a file format."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from infini.core.dtypes import DType
from infini.formats.packed import PANEL, PackedWeight
from infini.loaders.files import ModelError
from infini.models.config import Config
from infini.models.weights import Array

_PIECE_ELEMENTS = 1 << 22


class Name(NamedTuple):
    """A tensor's place in the model. Each file format has its own spelling of it."""

    role: str
    layer: int | None = None
    kind: str = "weight"
    """Either "weight" or "bias"."""
    expert: int | None = None


class Floats(NamedTuple):
    """A tensor of floats that is still in its file."""

    shape: tuple[int, ...]
    dtype: DType
    pieces: Callable[[], Iterator[tuple[slice, Array]]]
    """Gives all the rows, in short runs that each start a panel."""
    error: Callable[[str], ModelError]
    """Puts the names of the file and the tensor before a problem."""


class Quantized(NamedTuple):
    """A quantised matrix that is still in its file."""

    shape: tuple[int, ...]
    format: str
    order: Array | None
    write: Callable[[PackedWeight], None]
    error: Callable[[str], ModelError]


class Checkpoint(Protocol):
    norm_offset: float
    """What is to be added to the weight of each norm, other than a recurrent layer's."""
    fuses_mlp: bool
    """Whether an MLP's gate and up are one matrix."""

    def take(self, name: Name, shape: tuple[int, ...]) -> Floats | Quantized:
        """Checks that the tensor is there, with this shape. Only a projection may be quantised."""

    def refuse_the_rest(self) -> None:
        """Raises if a tensor that would change the result was not taken."""


def row_pieces(shape: tuple[int, ...]) -> Iterator[slice]:
    """Runs of whole panels, small enough that a copy of one adds little to the peak of memory."""
    columns = shape[1] if len(shape) > 1 else 1
    step = max(_PIECE_ELEMENTS // columns // PANEL, 1) * PANEL
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def place_of_expert(
    config: Config, name: Name, shape: tuple[int, ...], has_gate_and_up: bool
) -> tuple[int, tuple[int, ...]]:
    """Returns the matrix's first row in a tensor of all the experts, and that tensor's shape."""
    expert = name.expert
    assert expert is not None
    rows = shape[0] * (2 if has_gate_and_up else 1)
    start = expert * rows + (shape[0] if has_gate_and_up and name.role == "up" else 0)
    return start, (config.routing.experts, rows, shape[1])
