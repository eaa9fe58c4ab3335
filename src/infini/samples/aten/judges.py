"""Judges of results that are random or not unique. They test what defines the result.

A judge takes the inputs and the results, in float64 or complex128, and the tolerance.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from infini.backends.aten.derived.exceptions import words_of
from infini.core.contract import Arguments
from infini.samples.generators import Array

Judge = Callable[[Arguments, list[Array], float], None]
JUDGES: dict[str, Judge] = {}

_FALSE_ALARMS = 1e-12
"""The chance that right draws fail a test of their distribution."""
_SEED = 0x1F1A7C93
"""A seed that no provider will use, since a provider's draws have to be independent of ours."""
_ROUNDING = 0.005
"""How far rounding to 16 bits can move the share of draws that lie below a value."""


def judge(names: str) -> Callable[[Judge], None]:
    return lambda function: JUDGES.update(dict.fromkeys(words_of(names), function))


def _require(condition: Any, message: str) -> None:
    if not np.all(condition):
        raise AssertionError(message)


def require_close(what: str, actual: Array, expected: Array, tolerance: float) -> None:
    error, scale = np.max(abs(actual - expected)), np.max(abs(expected))
    _require(
        error <= tolerance * scale, f"{what} is off by {error:.3g}, in values up to {scale:.3g}"
    )


def _require_uniform(low: Array, high: Array) -> None:
    """Each draw is given as the part of [0, 1] that its distribution function maps to it.

    The limit is the Dvoretzky-Kiefer-Wolfowitz inequality.
    """
    ranks = np.sort(low + (high - low) * np.random.default_rng(_SEED).random(low.shape), axis=None)
    gap = np.max(abs(ranks - (np.arange(ranks.size) + 0.5) / ranks.size))
    limit = math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * ranks.size)) + _ROUNDING
    _require(gap <= limit, f"the draws' distribution is off by {gap:.3f}, more than {limit:.3f}")


@judge("bernoulli")
def _bernoulli(given: Arguments, results: list[Array], tolerance: float) -> None:
    (out,) = results
    chance = np.broadcast_to(given["p" if "p" in given else "input"], out.shape)
    _require(np.isin(out, (0, 1)), "a draw is neither 0 nor 1")
    _require(abs(out - chance) < 1, "a draw has a probability of 0")
    _require_uniform(np.where(out, 1 - chance, 0), np.where(out, 1, 1 - chance))


@judge("random")
def _random(given: Arguments, results: list[Array], tolerance: float) -> None:
    (out,), low, high = results, given.get("from", 0), given["to"]
    is_valid = (out % 1 == 0) & (out >= low) & (out < high)
    _require(is_valid, f"a draw is not a whole number from {low} to {high - 1}")
    _require_uniform((out - low) / (high - low), (out - low + 1) / (high - low))


@judge("normal")
def _normal(given: Arguments, results: list[Array], tolerance: float) -> None:
    scores = (results[0] - given["mean"]) / given["std"]
    _require(abs(scores) < 9, "a draw is not within 9 deviations of its mean")
    ranks = torch.special.ndtr(torch.from_numpy(scores)).numpy()
    _require_uniform(ranks, ranks)


@judge("multinomial")
def _multinomial(given: Arguments, results: list[Array], tolerance: float) -> None:
    weights, (out,) = given["input"].copy(), results
    _require(np.isin(out, range(weights.shape[1])), "a draw is not a category")
    rows = np.arange(len(out))
    for drawn in out.T:
        chances = weights / weights.sum(1, keepdims=True)
        _require(chances[rows, drawn] > 0, "a category is drawn twice without replacement")
        ends = chances.cumsum(1)[rows, drawn]
        _require_uniform(ends - chances[rows, drawn], ends)
        weights[rows, drawn] *= given["replacement"]


@judge("rrelu_with_noise")
def _rrelu(given: Arguments, results: list[Array], tolerance: float) -> None:
    input, lower, upper = given["input"], given["lower"], given["upper"]
    noise, out = results if given["training"] else (None, results[-1])
    if noise is None:
        noise = np.where(input > 0, 1, (lower + upper) / 2)
    else:
        ranks = (noise[input < 0] - lower) / (upper - lower)
        _require((ranks >= 0) & (ranks <= 1), "`noise` is not from `lower` to `upper`")
        _require(noise[input > 0] == 1, "`noise` is not 1 where `input` is positive")
        _require_uniform(ranks, ranks)
    require_close("`out`", out, input * noise, tolerance)


@judge("mode")
def _mode(given: Arguments, results: list[Array], tolerance: float) -> None:
    """Two thirds of each row are one value, which is thus the median."""
    input, dim = given["input"], given["dim"]
    values, indices = (r if given["keepdim"] else np.expand_dims(r, dim) for r in results)
    _require(values == np.median(input, dim, keepdims=True), "`values` are not the commonest")
    _require(np.isin(indices, range(input.shape[dim])), "`indices` are out of range")
    _require(np.take_along_axis(input, indices, dim) == values, "`indices` do not lead to `values`")


def _matrix(given: Arguments) -> Array:
    matrix: Array = given["A" if "A" in given else "input"]
    return matrix


def _require_orthonormal(name: str, columns: Array, tolerance: float) -> None:
    products = columns.swapaxes(-1, -2) @ columns
    require_close(f"the orthonormality of {name}", products, np.eye(products.shape[-1]), tolerance)


@judge("linalg_eigh internal_linalg_eigh")
def _eigh(given: Arguments, results: list[Array], tolerance: float) -> None:
    matrix, (values, vectors) = _matrix(given), results
    require_close("an eigenvalue", values, np.linalg.eigvalsh(matrix), tolerance)
    _require_orthonormal("the eigenvectors", vectors, tolerance)
    require_close("A V = V diag(w)", vectors * values[..., None, :], matrix @ vectors, tolerance)


@judge("linalg_eig linalg_eigvals")
def _eig(given: Arguments, results: list[Array], tolerance: float) -> None:
    matrix, (values, *rest) = _matrix(given), results
    right = np.linalg.eigvals(matrix)
    nearest = abs(right[..., None] - values[..., None, :]).argmin(-1)
    require_close("an eigenvalue", np.take_along_axis(values, nearest, -1), right, tolerance)
    for vectors in rest:
        require_close(
            "an eigenvector's norm", np.linalg.norm(vectors, axis=-2), np.ones(1), tolerance
        )
        require_close(
            "A V = V diag(w)", vectors * values[..., None, :], matrix @ vectors, tolerance
        )


@judge("svd linalg_svd internal_linalg_svd")
def _svd(given: Arguments, results: list[Array], tolerance: float) -> None:
    matrix, (left, values, right) = _matrix(given), results
    right = right.swapaxes(-1, -2) if "some" in given else right  # `svd` gives V, and others Vh.
    require_close("`S`", values, np.linalg.svd(matrix, compute_uv=False), tolerance)
    _require_orthonormal("`U`", left, tolerance)
    require_close("U diag(S) Vh", left * values[..., None, :] @ right, matrix, tolerance)


@judge("qr linalg_qr")
def _qr(given: Arguments, results: list[Array], tolerance: float) -> None:
    orthogonal, triangle = results
    _require(np.tril(triangle, -1) == 0, "`R` is not upper triangular")
    _require_orthonormal("`Q`", orthogonal, tolerance)
    require_close("Q R", orthogonal @ triangle, _matrix(given), tolerance)


@judge("geqrf")
def _geqrf(given: Arguments, results: list[Array], tolerance: float) -> None:
    orthogonal = torch.linalg.householder_product(*map(torch.from_numpy, results)).numpy()
    JUDGES["qr"](given, [orthogonal, np.triu(results[0])], tolerance)
