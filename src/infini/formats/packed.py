"""Defines `PackedWeight`, a weight matrix in the layout that the quantised kernels read."""

from typing import Any, NamedTuple

from infini.formats.layout import PANEL as PANEL

MOST_ROWS = 2**31
"""A weight's numbers of rows and of columns are both less than this."""


class PackedWeight(NamedTuple):
    """A weight of `[rows, columns]` for `quantized_linear`, as `infini.quantize` returns it.

    It owns its memory, and its layout is the same on every processor.
    """

    data: Any
    """A uint8 tensor, with a row for each panel of 16 rows of the weight."""
    order: Any
    """`None`, or an int32 tensor that gives the weight's column for each of the packed ones."""
    format: str
    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def nbytes(self) -> int:
        return sum(int(tensor.nbytes) for tensor in (self.data, self.order) if tensor is not None)

    def narrow(self, start: int, count: int) -> "PackedWeight":
        """Returns a view of `count` rows from row `start`, which must be a multiple of 16."""
        if start % PANEL or not 0 <= start <= start + count <= self.rows:
            rule = f"a multiple of {PANEL} and a count within the {self.rows} rows"
            raise ValueError(f"narrow: `start` and `count` need {rule}, got {start} and {count}")
        panels = slice(start // PANEL, -(-(start + count) // PANEL))
        return self._replace(data=self.data[panels], rows=count)

    def to(self, device: Any) -> "PackedWeight":
        """Returns the weight as torch tensors on `device`. Data already there is not copied."""
        import torch

        try:
            device = torch.device(device)
        except (TypeError, RuntimeError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"to: `device` needs a torch device, got {device!r:.80}") from error
        order = None if self.order is None else torch.as_tensor(self.order, device=device)
        return self._replace(data=torch.as_tensor(self.data, device=device), order=order)

    def __repr__(self) -> str:
        return f"<packed weight, {self.format} [{self.rows}, {self.columns}]>"


# Pickles then name the class `infini.PackedWeight`, even if this file moves.
PackedWeight.__module__ = "infini"
