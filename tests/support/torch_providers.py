"""Python providers for the derived operators, right and wrong, and what `infini check` says.

    python -m tests.support.torch_providers [OPERATOR...]

prints each right provider that fails a case, and each case that a wrong one passes.
"""

import contextlib
import io
import json
import re
import sys
import warnings

import pytest
import torch

import infini
from infini import conformance
from infini.backends import REGISTRY
from infini.backends.aten import derived
from infini.cli import main
from infini.core import signatures
from infini.core.contract import CONTRACTS
from infini.samples import aten
from infini.samples.aten.results import expected
from tests.support.operators import providers_restored

RIGHT, IDLE, SPOILT = 24, 25, 26
RANDOM = ("bernoulli", "multinomial", "normal", "random", "rrelu_with_noise")
"""One changed draw is still a fair sample."""


@pytest.fixture(autouse=True)
def unlinked_afterwards():
    with providers_restored():
        yield


def checked(*arguments):
    """The exit status and the JSON of `infini check`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["check", *map(str, arguments), "--json"])
    return status, json.loads(output.getvalue())


def adapter_of(contract, function):
    """An adapter that names every parameter, and passes them on in a dict."""
    names = contract.parameter_names
    spelt = ", ".join(map(signatures.python_name, names))
    scope = {"function": function, "names": names}
    return eval(f"lambda {spelt}: function(dict(zip(names, [{spelt}])))", scope)


def _spoil(tensor, arguments):
    """Moves the largest element by a few times the tolerance, or else by one."""
    flat = tensor.view(-1)
    if tensor.is_floating_point() or tensor.is_complex():
        place = flat.abs().nan_to_num(0, 0, 0).argmax()
        dtypes = [value.dtype.to_real() for value in arguments.values() if torch.is_tensor(value)]
        size = min(dtype.itemsize for dtype in dtypes if dtype.is_floating_point)
        step = {4: 1e-3, 8: 1e-9}.get(size, 0.05)
        flat[place] += step * max(abs(flat[place].item()), 1)
    else:
        flat[-1] = ~flat[-1] if tensor.dtype is torch.bool else flat[-1] + 1


def link_providers(name):
    contract = REGISTRY.contract(name)

    def run(arguments, change=None):
        given = {key: value for key, value in arguments.items() if value is not None}
        signature = conformance.bound(contract, given).signature
        inputs = {p.name: arguments[p.name] for p in signature if p.type != "out"}
        for key, result in expected(name, signature, inputs).items():
            if result.numel():
                arguments[key].copy_(result)
                if change:
                    change(arguments[key], arguments)

    functions = {RIGHT: run, IDLE: lambda _: None, SPOILT: lambda given: run(given, _spoil)}
    for slot, function in functions.items():
        infini.link(name, platform="cpu", slot=slot, tensors="torch")(
            adapter_of(contract, function)
        )


def wrong_verdicts(name):
    """Those that have kernels of ours also have cases of empty tensors, which nothing can spoil."""
    link_providers(name)
    _, report = checked(name, "--slot", RIGHT, "--slot", IDLE, "--slot", SPOILT)
    assert {case["slot"] for case in report["cases"]} == {RIGHT, IDLE, SPOILT}
    return [
        case
        for case in report["cases"]
        if case["status"] != ("passed" if case["slot"] == RIGHT else "failed")
        and not (case["slot"] == SPOILT and name in RANDOM)
        and not (case["status"] == "declined" and "is a number" in str(case))  # Not ATen's form.
        and not (
            case["status"] == "passed"
            and re.search(r"\(0, \d|of nothing", str(case))
            and name in CONTRACTS
        )
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for operator in sys.argv[1:] or sorted(filter(aten.has_cases, derived.names())):
        for verdict in wrong_verdicts(operator):
            print(*verdict.values(), sep=" | ", flush=True)
