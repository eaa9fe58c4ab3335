"""A program that uses the shipped Cambricon providers. It needs a process of its own."""

import itertools
import types

import pytest
import torch
import torch.nn.functional as F
import torch_mlu

from infini import ops

OTHER_STREAM = 0x7F00
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def placed(values, is_strided):
    """The tensor on the device, and the buffer around it."""
    if not is_strided:
        return (tensor := values.to("mlu")), tensor
    buffer = torch.full((*values.shape[:-1], 2 * values.shape[-1]), 7, dtype=values.dtype)
    buffer[..., ::2] = values
    buffer = buffer.to("mlu")
    return buffer[..., ::2], buffer


def places_of_work(function, *arguments, **keywords):
    """The devices and streams that a call uses. It must leave the current ones as they were."""

    def current():
        return torch_mlu.current_device(), [torch_mlu.current_stream(n) for n in (0, 1)]

    before = current()
    torch_mlu.work.clear()
    try:
        function(*arguments, **keywords)
    finally:
        assert current() == before
    assert "copy" in [name for name, *_ in torch_mlu.work]
    return {(device, stream) for _, device, stream in torch_mlu.work}


def check_values(dtype, strided_input, strided_out, stream):
    x, weight = torch.randn(2, 3, 16).to(dtype), torch.randn(16).to(dtype)
    gated = F.silu(x[..., :8].double()) * x[..., 8:].double()
    normalised = F.rms_norm(x.double(), [16], weight.double(), 0.25)
    input, weight = placed(x, strided_input)[0], placed(weight, strided_input)[0]
    for function, others, expected in (
        (ops.silu_and_mul, (), gated),
        (ops.rms_norm, (weight, 0.25), normalised),
    ):
        out, buffer = placed(torch.full(expected.shape, torch.nan, dtype=dtype), strided_out)
        used = places_of_work(function, input, *others, out, stream=stream)
        assert used == {(0, stream or 2)}
        bound = TOLERANCES[dtype]
        torch.testing.assert_close(out.cpu().double(), expected, rtol=bound, atol=bound)
        assert not strided_out or (buffer.cpu()[..., 1::2] == 7).all()
        assert torch.equal(input.cpu(), x)


def check_current_stream_and_device():
    x, out = torch.randn(2, 8).to("mlu"), torch.empty(2, 4, device="mlu")
    with torch_mlu.stream(torch_mlu.ExternalStream(OTHER_STREAM, 0)):
        for stream, used in ((None, OTHER_STREAM), (OTHER_STREAM, OTHER_STREAM), (0, 2), (9, 9)):
            for current_device in (0, 1):
                with torch_mlu.device(current_device):
                    assert places_of_work(ops.silu_and_mul, x, out, stream=stream) == {(0, used)}


def check_exception():
    x, out = torch.randn(3, 2).to("mlu"), torch.zeros(3, 1).to("mlu")
    with torch_mlu.device(1), pytest.raises(RuntimeError, match="a width of 1 is unsupported"):
        places_of_work(ops.silu_and_mul, x, out, stream=OTHER_STREAM)
    assert not out.cpu().any()


def check_other_forms():
    x = torch.randn(3, 8)
    expected, input = F.silu(x[:, :4]) * x[:, 4:], x.to("mlu")
    torch.testing.assert_close(ops.silu_and_mul(input).cpu(), expected)
    names = ("data_ptr", "shape", "stride", "dtype", "device")
    duck = types.SimpleNamespace(**{name: getattr(input, name) for name in names})
    torch.testing.assert_close(ops.silu_and_mul(duck).cpu(), expected)
    with pytest.raises(NotImplementedError, match=r"slot 16 \(apex_fused_layer_norm\): `weight`"):
        ops.rms_norm(input, torch.ones(8).half().to("mlu"))
    with pytest.raises(NotImplementedError, match="`weight` needs to be a tensor, got None"):
        ops.rms_norm(input, eps=1e-6)


def check_that_the_stand_in_rejects_a_wrong_bias():
    from infini.backends.linked import providers, resolution

    function = resolution.function(providers.PROVIDERS["silu_and_mul", "cambricon", 16])
    for bias in (torch.empty(0), torch.zeros(1).int(), torch.empty(0).int().to("mlu")):
        with pytest.raises(RuntimeError, match="wrong bias"):
            function(torch.randn(2, 8).to("mlu"), bias)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in ("cambricon", "mlu"):
        assert ops.SiluAndMul.active_implementation_indices(name) == [16]
        assert ops.RmsNorm.active_implementation_indices(name) == [16]
    for settings in itertools.product(TOLERANCES, *[(False, True)] * 2, (None, 0, OTHER_STREAM)):
        check_values(*settings)
    check_current_stream_and_device()
    check_exception()
    check_other_forms()
    check_that_the_stand_in_rejects_a_wrong_bias()
    print("finished")
