"""The `infini` device. `test_device.py` runs this in a process of its own, since a process cannot
undo the registration."""

import copy
import functools
import gc
import io
import pickle
import re
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import infini
from infini.integrations.device import kernels, memory
from tests.support.models import SIZES

infini.register_device()
infini.register_device()
DEVICE = torch.device("infini", 0)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def reached(monkeypatch):
    """The names of our operators that have run."""
    names, attempt = [], kernels._attempt

    def record(name, *arguments):
        result = attempt(name, *arguments)
        if result is not NotImplemented:
            names.append(name)
        return result

    monkeypatch.setattr(kernels, "_attempt", record)
    return names


def check(function, *inputs, reference=torch.float64, tolerance=1e-5):
    """On the device, `function` gives what it gives on the CPU."""
    found = function(*[x.to(DEVICE) for x in inputs])
    usual = function(*[x.clone() for x in inputs])
    exact = function(*[x.to(reference, copy=True) if x.is_floating_point() else x for x in inputs])
    assert (found.device, found.dtype) == (DEVICE, usual.dtype)
    torch.testing.assert_close(
        found.cpu(), exact, rtol=tolerance, atol=tolerance, check_dtype=False
    )
    return found, usual


OURS = {
    "add": ("add", lambda x, y: torch.add(x, y[0], alpha=3)),
    "mul": ("mul", lambda x, y: x.T * y.T),
    "mm": ("matmul", lambda x, y: x @ y.T),
    "bmm": ("matmul", lambda x, y: x.view(2, 2, 6) @ y.view(2, 6, 2)),
    "addmm": ("gemm", lambda x, y: torch.addmm(x[:, 0], x, y.T, beta=0.5, alpha=2)),
    "linear": ("linear", lambda x, y: F.linear(x, y, y[:, 0])),
    "relu": ("relu", lambda x, y: F.relu(x)),
    "silu": ("silu", lambda x, y: F.silu(x.T)),
    "gelu": ("gelu", lambda x, y: F.gelu(x, approximate="tanh")),
    "softmax": ("softmax", lambda x, y: x.softmax(0)),
    "rms_norm": ("rms_norm", lambda x, y: F.rms_norm(x, [6], y[0], 1e-3)),
    "plain rms_norm": ("rms_norm", lambda x, y: F.rms_norm(x, [6])),
    "embedding": ("embedding", lambda x, y: F.embedding(torch.tensor([3, 0], device=x.device), x)),
    "attention": (
        "scaled_dot_product_attention",
        lambda x, y: F.scaled_dot_product_attention(x[None], y[None], y[None], is_causal=True),
    ),
}


@pytest.mark.parametrize(("name", "function"), OURS.values(), ids=OURS)
def test_standard_operators_reach_our_kernels(name, function, reached):
    found, usual = check(function, torch.randn(4, 6), torch.randn(4, 6))
    assert reached == [name]
    assert found.stride() == usual.stride()


OTHERS = {
    "numbers": lambda x: (2 - x) ** 2 % 100 / 3,
    "promotion": lambda x: x + torch.arange(6, device=x.device),
    "reduction": lambda x: x.max(1).values.cumsum(0),
    "mask": lambda x: x[x > 0],
    "in place": lambda x: x[1:].mul_(2).t_(),
    "resized out": lambda x: torch.exp(x, out=x.new_empty(0)),
    "two outs": lambda x: torch.sort(x, out=(x.new_empty(0), x.new_empty(0).long()))[0],
    "copying reshape": lambda x: x.T.reshape(-1),
    "complex": lambda x: torch.view_as_complex(x.view(4, 3, 2)).conj().exp().imag,
    "convolution": lambda x: F.conv1d(x[None], x[None, :, :2]),
    "lists": lambda x: torch.cat(torch._foreach_add(list(x.split(2)), 1)),
}


@pytest.mark.parametrize("function", OTHERS.values(), ids=OTHERS)
def test_the_rest_falls_back(function, reached):
    check(function, torch.randn(4, 6))
    assert not reached


def test_a_norm_over_two_axes_is_taken_apart(reached):
    check(lambda x: F.rms_norm(x, [4, 6]), torch.randn(4, 6))
    assert "rms_norm" not in reached


def test_the_fallback_copies_nothing():
    x, seen = torch.randn(5, device=DEVICE), []
    library = torch.library.Library("probe", "DEF")
    library.define("twice(Tensor x) -> Tensor")

    def twice(tensor):
        result = tensor * 2
        seen.extend((tensor.device.type, tensor.data_ptr(), result.data_ptr()))
        return result

    library.impl("twice", twice, "CPU")
    y = torch.ops.probe.twice(x[1:])
    assert seen == ["cpu", x[1:].data_ptr(), y.data_ptr()]


def test_errors_are_those_of_aten():
    x = torch.ones(2, 3, device=DEVICE)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        x @ x
    with pytest.raises(IndexError, match="index out of range"):
        F.embedding(torch.tensor([2], device=DEVICE), x)
    with pytest.raises(ValueError, match="only the device infini:0, got infini:1"):
        x.to("infini:1")
    with pytest.raises(NotImplementedError, match="only plain strided tensors"):
        x.to_sparse()


def test_moves_copy_and_views_alias():
    source = torch.zeros(2, 3)
    x = source.pin_memory().to(DEVICE, non_blocking=True)
    back = x.to("cpu", non_blocking=True)
    x.T[1].fill_(4)
    assert x.tolist() == [[0, 4, 0]] * 2
    assert not back.any()
    assert (source.is_pinned(), source.pin_memory().is_pinned()) == (False, True)
    assert repr(x[0]) == "tensor([0., 4., 0.], device='infini:0')"
    assert source.infini().is_infini


def test_memory_lives_as_long_as_its_last_view_and_follows_a_resize():
    x = torch.arange(4.0, device=DEVICE)
    view, host = x[:2], weakref.ref(memory.host_storage(x.untyped_storage()))
    x.resize_(100_000)[0] = 7
    assert (view.data_ptr(), view.untyped_storage().nbytes()) == (x.data_ptr(), 400_000)
    del x
    gc.collect()
    assert view.tolist() == [7, 1]
    del view
    assert host() is None


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.new_empty(0).set_(x.untyped_storage().clone()),
        lambda x: x.new_empty(0).set_(
            x.untyped_storage().new().resize_(12).copy_(x.untyped_storage())
        ),
        lambda x: x.new_empty(0).set_(
            torch.UntypedStorage(12, device="infini").copy_(x.untyped_storage())
        ),
    ],
)
def test_copies_through_storages(duplicate):
    x = torch.arange(3.0, device=DEVICE)
    twin = duplicate(x)
    x.zero_()
    assert (twin.device, twin.tolist()) == (DEVICE, [0, 1, 2])


def test_the_base_class_of_storages_makes_them_on_the_device_too():
    base = torch._C.StorageBase
    made = base.__new__(torch.UntypedStorage, 12, device=DEVICE)
    assert [(s.device, s.nbytes()) for s in (made, base.new(made))] == [(DEVICE, 12), (DEVICE, 0)]


@pytest.mark.parametrize("size", [0, 8])
def test_a_view_of_a_shrunk_storage_is_refused_until_it_is_restored(size):
    x = torch.ones(4, device=DEVICE)
    view, storage = x[2:], x.untyped_storage()
    storage.resize_(size)
    for function in (infini.ops.relu, torch.exp):
        with pytest.raises(ValueError, match=f"needs 16 bytes of its storage.*resized to {size}"):
            function(view)
    assert storage.nbytes() == size
    x.resize_(4).fill_(3)
    assert infini.ops.relu(view).tolist() == [3, 3]


def test_storages_of_other_devices_are_as_before():
    storage = torch.UntypedStorage([1, 2])
    assert (storage.device.type, storage.clone().resize_(1).tolist()) == ("cpu", [1])
    assert storage.new().nbytes() == 0


def test_random_numbers_follow_the_seed():
    with torch.random.fork_rng(device_type="infini"):
        first = torch.randn(3, device=DEVICE)
    assert torch.equal(first.cpu(), torch.randn(3))


def test_our_operators_take_the_devices_tensors():
    check(infini.ops.silu_and_mul, torch.randn(3, 8))
    x = torch.ones(3, device=DEVICE)
    infini.ops.add(x, x, x)
    infini.ops.mul(x.requires_grad_(), x).sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([2] * 3, [4] * 3)


def test_compiling_on_the_device():
    def function(x):
        return infini.ops.add(F.linear(x, x), x[:, :3])

    fast, x = torch.compile(function, fullgraph=True, backend="aot_eager"), torch.randn(3, 8)
    torch.testing.assert_close(fast(x.to(DEVICE)).cpu(), x @ x.T + x[:, :3])


def test_the_code_in_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "manual"})


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.RMSNorm(8, 1e-6), nn.Linear(12, 8)
        self.gate, self.up = nn.Linear(8, 12, bias=False), nn.Linear(8, 12, bias=False)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def test_a_gated_mlp_and_its_gradients(reached):
    model, x = GatedMlp(), torch.randn(2, 3, 8)
    moved, exact = copy.deepcopy(model).to("infini"), model.double()
    close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5, check_dtype=False)
    with torch.inference_mode():
        close(moved(x.to("infini")).cpu(), exact(x.double()))
    assert reached == ["rms_norm", "linear", "silu", "linear", "mul", "linear", "add"]
    moved(x.to("infini")).square().sum().backward()
    exact(x.double()).square().sum().backward()
    close([p.grad.cpu() for p in moved.parameters()], [p.grad for p in exact.parameters()])


@torch.no_grad()
def test_recurrent_layers():
    for layer in (nn.LSTM(4, 3), nn.GRU(4, 3)):
        x = torch.randn(5, 4)
        expected = layer(x)[0]
        torch.testing.assert_close(layer.to(DEVICE)(x.to(DEVICE))[0].cpu(), expected)


@torch.no_grad()
def test_a_model_of_smollm2s_architecture_generates(reached):
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, initializer_range=0.2)
    model = transformers.LlamaForCausalLM(config).eval()
    ids, mask = torch.randint(256, (2, 5)), torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])

    def generate(device):
        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        found = model.to(device).generate(ids.to(device), attention_mask=mask.to(device), **options)
        return found.sequences.cpu(), torch.stack(found.logits).cpu()

    torch.testing.assert_close(generate("cpu"), generate("infini"), rtol=1e-4, atol=1e-4)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert {"embedding", "linear", "silu", "scaled_dot_product_attention"} < set(reached)


def test_device_calls():
    module = torch.infini
    assert (module.is_available(), module.device_count(), module.current_device()) == (True, 1, 0)
    with module.device("infini:0"):
        module.set_device(0)
        module.synchronize(DEVICE)
    assert module.get_device_name() == "InfiniOps CPU"
    for wrong in (1, "cpu", "infini:2"):
        with pytest.raises(ValueError, match="infini"):
            module.set_device(wrong)


def test_the_current_stream_belongs_to_a_thread():
    module, seen = torch.infini, []
    side = module.Stream()
    with module.stream(side):
        thread = threading.Thread(target=lambda: seen.append(module.current_stream()))
        thread.start()
        thread.join()
        assert module.current_stream() is side
        side.wait_stream(module.default_stream())
    assert seen == [module.default_stream()] == [module.current_stream()]
    assert side.native_handle != module.default_stream().native_handle
    with pytest.raises(NotImplementedError, match="priority"):
        module.Stream(priority=-1)


def test_events():
    module = torch.infini
    start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
    start.record()
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(end)
    module.current_stream().record_event(end).synchronize()
    assert end.query()
    assert start.elapsed_time(end) == -end.elapsed_time(start) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(module.current_stream().record_event())
    for flag in ("blocking", "interprocess"):
        with pytest.raises(NotImplementedError, match=flag):
            module.Event(**{flag: True})
