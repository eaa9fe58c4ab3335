"""Every overload of every derived operator, against torch's functional result."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from infini import ops
from infini.backends import REGISTRY
from infini.backends.aten.derived.exceptions import words_of
from infini.samples.aten.inputs import inputs
from tests.backends.aten import samples


def check(function, arguments, expected, by_keyword):
    torch.manual_seed(1)
    assert (function(**arguments) if by_keyword else function(*arguments.values())) is None
    for key, value in expected.items():
        got = np.asarray(arguments[key])
        np.testing.assert_allclose(got, value.resolve_conj(), 1e-5, 1e-5, strict=True, err_msg=key)


def is_same(first, second):
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def spread_out(value):
    """A NumPy array with gaps between its elements."""
    if isinstance(value, list):
        return list(map(spread_out, value))
    if not isinstance(value, torch.Tensor) or value.dtype is torch.float8_e4m3fn:
        return value
    return np.stack([value.numpy()] * 2, axis=-1)[..., 0]


@pytest.mark.parametrize("name", samples.RUNNABLE)
def test_every_overload_matches_torch(name):
    function = getattr(ops, name)
    for _, arguments, expected in samples.overloads(name):
        # The second call of a plan may take another path than the first.
        for by_keyword in (False, False, True):
            copies = samples.copied(arguments)
            check(function, copies, expected, by_keyword)
            for key in arguments.keys() - expected.keys():
                if isinstance(arguments[key], torch.Tensor):
                    assert is_same(copies[key], arguments[key]), f"`{key}` was changed"
        for _ in range(2):
            arrays = {key: spread_out(value) for key, value in arguments.items()}
            if "storage_offset" in arrays:  # It counts within a contiguous `source`.
                arrays["source"] = arguments["source"].numpy()
            check(function, arrays, expected, by_keyword=True)


def as_bytes(value):
    is_bool = isinstance(value, torch.Tensor) and value.dtype is torch.bool
    return value.to(torch.uint8) if is_bool else value


@pytest.mark.parametrize(
    "name",
    sorted(
        words_of("masked_{fill,select} where all any logical_{and,not,or,xor} is{neg,pos}inf")
        | words_of("signbit isin eq ne not_equal ge gt greater{,_equal} le lt less{,_equal}")
    ),
)
def test_uint8_stands_for_bool(name):
    """C++ has no bool dtype. Any byte but 0 is true in a mask."""
    for _, arguments, expected in samples.overloads(name):
        for _ in range(2):
            passed = {key: as_bytes(value) for key, value in samples.copied(arguments).items()}
            for key in passed.keys() & {"mask", "condition"}:
                passed[key] *= 6
            results = {key: as_bytes(value) for key, value in expected.items()}
            check(getattr(ops, name), passed, results, by_keyword=False)


@pytest.mark.filterwarnings("error")
def test_a_uint8_index_is_a_mask():
    out = np.zeros((2, 2))
    ops.index(np.arange(6.0).reshape(2, 3), [None, np.uint8([6, 0, 1])], out)
    assert out.tolist() == [[0, 2], [3, 5]]


@pytest.mark.parametrize("name", samples.RUNNABLE)
def test_a_wrong_output_shape_writes_nothing(name):
    for signature, arguments, expected in samples.overloads(name):
        outputs = [p.name for p in signature if p.name == "out" or p.type == "out"]
        for key in (key for key in outputs if expected[key].numel()):
            wrong = {**arguments, key: torch.stack([arguments[key]] * 2)}
            passed = samples.copied(wrong)
            with pytest.raises(ValueError, match=f"^{name}: `{key}` needs shape"):
                getattr(ops, name)(**passed)
            assert all(is_same(passed[written], wrong[written]) for written in expected)


@pytest.mark.parametrize("name", sorted(samples.NEED_A_GPU | samples.NEED_ANOTHER_LAYOUT))
def test_what_cannot_run_on_cpu_says_so(name):
    (signature,) = REGISTRY.contract(name).signatures
    with pytest.raises(RuntimeError, match=f"^{name}: "):
        getattr(ops, name)(**inputs(name, signature), out=torch.empty(3, 4))


def test_the_docs_name_what_cannot_run_on_cpu_and_their_example_runs():
    page = (Path(__file__).parents[3] / "docs/aten-operators.md").read_text("utf-8")
    named = re.findall(r"`([a-z]\w+)`", page.partition("## What cannot run on CPU")[2])
    assert set(named) == samples.NEED_A_GPU | samples.NEED_ANOTHER_LAYOUT
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
