"""Accelerated models on the example's torch plugin, each time in a process of its own."""

import os
from pathlib import Path

import pytest

from tests.support.processes import run_python
from tests.support.triton_workers import needs_triton

ROOT = Path(__file__).parents[3]
PATHS = os.pathsep.join(
    map(str, [ROOT, ROOT / "examples/vendor/src", os.environ.get("PYTHONPATH", "")])
)

pytestmark = pytest.mark.slow


@needs_triton
def test_the_tests_for_an_accelerator_pass_in_the_interpreter():
    tests = str(Path(__file__).with_name("test_on_device.py"))
    code = f"""
        import contextlib, sys, pytest
        import tests.support.watched_device
        with contextlib.redirect_stdout(sys.stderr):
            sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--devices=acme", {tests!r}]))
    """
    assert " passed" in run_python(code, PYTHONPATH=PATHS, TRITON_INTERPRET=1)[1]


@pytest.mark.parametrize(
    ("device", "setup", "reason"),
    [
        ("acme", "import torch_acme", "needs one of [8]"),
        pytest.param(
            "acme",
            "import acme_infini, torch_acme; infini.core.platforms._add(acme_infini.PLATFORM)",
            "Triton has no working back end for acme",
            marks=needs_triton,
        ),
        ("infini", "infini.register_device()", "not the device of any platform"),
    ],
    ids=["no row", "no Triton", "infini"],
)
def test_a_device_without_our_kernels_runs_the_original_code(device, setup, reason):
    code = f"""
        import infini, torch
        {setup}
        torch.set_grad_enabled(False)
        if {device!r} == "acme":  # `Module.to` then assigns to `data`, as it does for `cuda`.
            torch._has_compatible_shallow_copy_type = lambda *tensors: True
        layer, x = torch.nn.Linear(32, 16, bias=False), torch.randn(3, 32)
        rounded = infini.accelerate(layer, quantize="q8_0").state_dict()["weight"]
        infini.accelerate(layer.to({device!r}), quantize="q8_0")
        assert type(layer.weight) is torch.nn.Parameter
        with infini.profile() as profile:
            actual = layer(x.to({device!r})).cpu()
        torch.testing.assert_close(actual, x @ rounded.T)
        assert {device!r} == "infini" or not profile.rows
        assert not infini.integrations.acceleration.replacement.is_plain(x.to({device!r}))
    """
    errors = run_python(code, PYTHONPATH=PATHS, TRITON_INTERPRET=0)[1]
    assert f"layers on {device} run as before" in errors
    assert reason in errors
