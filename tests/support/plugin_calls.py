"""Calls on real PrivateUse1 tensors. Each function needs a process that has no plugin yet."""

import ctypes
import functools
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

import infini
from infini import conformance, ops
from infini.backends.linked.shipped.cpu.torch_cpu import TORCH_CPU
from infini.core import dtypes, platforms
from infini.core.contract import CONTRACTS
from infini.dispatch import torch_bridge
from infini.runtime import readers, storages
from tests.support.accelerators import OnDevice
from tests.support.operators import TESTED, forget_plans, usual_dtype


def slots_of(function, *arguments, **keywords):
    with infini.profile() as profile:
        function(*arguments, **keywords)
    return [row.slot for row in profile.rows]


def check_silu(device, slots):
    x = torch.linspace(-3, 3, 24).reshape(4, 6)
    expected = torch.nn.functional.silu(x.double()).T
    result = ops.silu(x.to(device).T)
    assert result.device == torch.device(device, 0)
    torch.testing.assert_close(result.cpu().double(), expected, rtol=1e-6, atol=1e-6)
    assert slots_of(ops.silu, x.to(device).T) == slots


def check_foreign_memory(device, **keywords):
    x, out = np.arange(-2, 2, dtype="f"), np.full(4, 9, "f")
    ops.relu(OnDevice(x, device), OnDevice(out, device), **keywords)
    assert out.tolist() == [0, 0, 0, 1]


def on_a_device_with_no_row():
    from infini.cli import main
    from tests.support import c_interface as c

    assert ops.Silu.active_implementation_indices("acme") == []
    import torch_acme  # noqa: F401

    assert ops.Silu.active_implementation_indices("acme") == [8]
    assert platforms.accepted_names() == ["cpu", "acme"]
    check_silu("acme", [8])
    with mock.patch.object(readers, "_read_torch", None):  # The launcher now reads these itself.
        check_silu("acme", [8])
    check_foreign_memory("acme")
    assert main(["check", "--device", "acme:0", "rms_norm"]) == 0
    with pytest.raises(ValueError, match="'meta'; accepted here are cpu, acme"):
        ops.relu(torch.ones(3, device="meta"))

    x, out = np.arange(-2, 2, dtype="f"), np.full(4, 9, "f")
    assert c.slots("relu", 12) == [8]
    c.call("relu", c.tensor(x, device_type=12), c.tensor(out, device_type=12))
    assert out.tolist() == [0, 0, 0, 1]

    x, seen, relu = torch.ones(3, device="acme"), [], torch.relu

    def spy(tensor):
        seen.append(torch_bridge.stream_reader(platforms.Device("acme", 0))())
        return relu(tensor)

    with mock.patch.object(torch, "relu", spy), torch.acme.stream(side := torch.acme.Stream()):
        for stream in (None, 0, 41):
            ops.relu(x, x, stream=stream)
    assert seen == [side.acme_stream, 0, 41]

    with mock.patch.object(storages, "_has_own_class", return_value=True):
        forget_plans()
        with pytest.raises(NotImplementedError, match="`input` needs to be a torch tensor"):
            check_foreign_memory("acme")

    for name in ("Stream", "ExternalStream", "current_stream", "default_stream", "stream"):
        delattr(torch.acme, name)
    del torch.acme.device, torch.acme.device_count
    check_silu("acme", [8])
    assert ops.relu(x, stream=0).tolist() == [1] * 3
    with pytest.raises(ValueError, match=r"^relu: `stream` needs .* got 41"):
        ops.relu(x, x, stream=41)
    assert main(["check", "--device", "acme", "relu"]) == 0


def on_an_added_platform_in_the_interpreter():
    assert ops.Silu.active_implementation_indices("zenith") == [0, 8]
    check_silu("acme", [0])
    assert slots_of(ops.silu, torch.ones(3, dtype=torch.float16, device="acme")) == [8]
    for name in ("rms_norm", "linear", "top_k_top_p_sampler"):
        check_first_case(name, "acme", 0)

    unmapped = OnDevice(np.zeros(4, "f"), "acme")
    unmapped.data_ptr = lambda: 4096
    with pytest.raises(NotImplementedError, match="interpreter cannot reach the memory of acme:0"):
        ops.relu(unmapped, unmapped, implementation_index=0)


def on_an_added_platform_that_triton_cannot_serve():
    from tests.support.triton_targets import Driver, driving

    assert ops.Silu.active_implementation_indices("acme") == [0, 8]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_silu("acme", [8])
    x, others = torch.ones(3, device="acme"), Driver("sm_80")
    others.get_active_torch_device = lambda: torch.device("cuda", 0)
    with driving(others), pytest.raises(NotImplementedError, match="its driver is for cuda"):
        ops.relu(x, implementation_index=0)
    with (
        mock.patch.object(platforms, "has_limits", return_value=True),
        pytest.warns(RuntimeWarning, match="Triton has no working back end for acme") as caught,
    ):
        assert slots_of(ops.relu, x) == slots_of(ops.sigmoid, x) == [8]
    assert len(caught) == 1


def check_first_case(name, device, slot, prepare=lambda tensor: tensor):
    contract, dtype = CONTRACTS[name], usual_dtype(name, dtypes.float32)
    case = next(conformance.cases(contract, dtype))
    expected = None if case.judge else conformance.reference(contract, case)
    given = conformance.on_device(contract, case.arguments, device)
    conformance.map_tensors(lambda x: x.is_cpu or prepare(x), given)
    getattr(ops, name)(**given, implementation_index=slot)
    actual = conformance.map_tensors(lambda x: conformance.to_numpy(x.cpu()), given)
    conformance.compare(contract, case, dtype, actual, expected)


def on_ascend():
    """In the interpreter."""
    from tests.support import torch_npu

    def tiled(tensor):
        return torch_npu.npu_format_cast_(tensor.to("npu"), torch_npu.FRACTAL_NZ)

    _foreign_memory_on_ascend(torch_npu)
    _plans_and_recordings_on_ascend(torch_npu, tiled)
    _views_on_ascend(tiled)
    _providers_on_ascend(tiled)
    for name in TESTED:
        if 8 in getattr(ops, CONTRACTS[name].class_name).active_implementation_indices("npu"):
            check_first_case(name, "npu", 8, tiled)


def _foreign_memory_on_ascend(torch_npu):
    check_foreign_memory("npu", implementation_index=8)
    with mock.patch.object(torch_npu, "_C", None):
        forget_plans()
        check_foreign_memory("npu", implementation_index=0)  # A kernel needs no storage.
        out = OnDevice(np.full((2, 2), 9, "f"), "npu")
        x = OnDevice(np.ones((2, 2), "f"), "npu")
        refusal = r"^matmul: no slot accepts .*slot 0.*torch tensor.*slot 8.*torch tensor"
        with pytest.raises(NotImplementedError, match=refusal):
            ops.matmul(x, x, out)
        assert (out.array == 9).all()
        with pytest.raises(
            NotImplementedError, match=r"^add: an argument needs to be a torch tensor"
        ):
            ops.add(torch.ones(2, 2, device="npu", requires_grad=True), x)
    forget_plans()


def _plans_and_recordings_on_ascend(torch_npu, tiled):
    host = torch.arange(-6.0, 6).reshape(3, 4)
    x, out = host.to("npu"), torch.empty(3, 4, device="npu")
    for make, slot in ((lambda: x, 0), (lambda: tiled(host), 8), (lambda: x, 0)):
        assert slots_of(ops.relu, make(), out.zero_()) == [slot]
        assert torch.equal(out.cpu(), host.relu())
    with pytest.raises(NotImplementedError, match="`input` is in ascend's private format 29"):
        ops.relu(tiled(host), out, implementation_index=0)

    with infini.record() as recording:
        ops.relu(x, out)
    recording.replay()
    torch_npu.npu_format_cast_(x, torch_npu.FRACTAL_NZ)
    with pytest.raises(RuntimeError, match=r"`input` was .* cannot be replayed"):
        recording.replay()


def _providers_on_ascend(tiled):
    link = functools.partial(infini.link, "relu", platform="ascend")
    libc = infini.Library("libc", path="libc.so.6")
    in_c = {"library": libc, "symbol": "void* memcpy(void*, const void*, size_t)"}
    link(slot=20, **in_c)(lambda copy, input, out: copy(out, input, input.nbytes))
    link(slot=21)(lambda input, out: out.copy_(input))
    in_cpp = {
        "symbol": "at::cpu::silu_out(at::Tensor&, at::Tensor const&)",
        "returns": "at::Tensor&",
    }

    @link(slot=22, library=TORCH_CPU, **in_cpp)
    def takes_tensors(unused, input, out):
        ctypes.memmove(out.data_ptr(), input.data_ptr(), input.nbytes)

    host = torch.arange(12.0).reshape(3, 4)
    for slot in (20, 21, 22):
        assert torch.equal(ops.relu(host.to("npu"), implementation_index=slot).cpu(), host)
    for x, out in ((tiled(host), torch.zeros(3, 4).to("npu")), (host.to("npu"), tiled(host * 0))):
        for slot in (20, 21):
            with pytest.raises(NotImplementedError, match="is in ascend's private format 29"):
                ops.relu(x, out, implementation_index=slot)
        ops.relu(x, out, implementation_index=22)
        assert torch.equal(out.cpu(), host)


def _views_on_ascend(tiled):
    host = torch.arange(-6.0, 6).reshape(3, 4)
    assert torch.equal(ops.relu(x := tiled(host), x) or x.cpu(), host.relu())

    row = host[0].to("npu").expand(3, 4)
    assert torch.equal(ops.add(tiled(row), tiled(host)).cpu(), host[0] + host)

    whole = host.to("npu")
    first, second = whole[:2], whole[1:]
    tiled(whole)
    with pytest.raises(ValueError, match="both written and must not overlap"):
        ops.fused_add_rms_norm(first, second, torch.ones(4, device="npu"), 1e-6)
    ops.add(first, first, second)
    assert torch.equal(whole.cpu(), torch.cat([host[:1], 2 * host[:2]]))

    out = tiled(torch.zeros(3, 4))
    for _ in range(2):  # The second call of an ATen operator may write directly.
        ops.cumsum(tiled(host), 1, None, out.zero_())
        assert torch.equal(out.cpu(), host.cumsum(1))

    x = tiled(host).requires_grad_()
    ops.swiglu(x, x).sum().backward()
    wide = host.double().requires_grad_()
    (wide * torch.nn.functional.silu(wide)).sum().backward()
    torch.testing.assert_close(x.grad.cpu().double(), wide.grad, rtol=1e-5, atol=1e-6)

    base = tiled(torch.zeros(3, 4))
    last_rows = [0, 16, 2, 4, 4, 1]  # A compiled graph passes a view as its base and geometry.
    ops.relu(x)  # This defines the operator for torch.
    torch.ops.infini_views.relu.out([base], torch.float32, host[1:].to("npu"), last_rows)
    assert torch.equal(base.cpu(), torch.cat([torch.zeros(1, 4), host[1:].relu()]))
