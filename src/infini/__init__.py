"""Operators for neural-network inference. The operators themselves are in `infini.ops`."""

from typing import TYPE_CHECKING, TypeVar

from infini import ops
from infini.core.errors import missing_extra
from infini.core.threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    import torch

__all__ = ["accelerate", "get_num_threads", "ops", "restore", "set_num_threads"]

_Model = TypeVar("_Model", bound="torch.nn.Module")


def accelerate(model: _Model) -> _Model:
    """Makes the recognised layers of a torch model use our CPU kernels. Returns the same model.

    No weight is copied. A call that needs gradients, or that the kernels cannot express, runs the
    original code. The logger `infini` says, at level INFO, what was replaced and what was left.
    """
    try:
        from infini.integrations import acceleration
    except ImportError as error:
        raise missing_extra("accelerate", "torch", error) from error
    acceleration.accelerate(model)
    return model


def restore(model: _Model) -> _Model:
    """Undoes `accelerate`. Returns the same model."""
    try:
        from infini.integrations import acceleration
    except ImportError as error:
        raise missing_extra("restore", "torch", error) from error
    acceleration.restore(model)
    return model
