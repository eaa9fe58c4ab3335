"""What only a real device shows. On CPU, which has no streams, only the values are tested."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from infini import ops
from infini.core import platforms
from tests.support.operators import forget_plans

pytestmark = pytest.mark.on_device


@pytest.fixture
def module(platform):
    if platform is platforms.CPU:
        pytest.skip("needs an accelerator")
    return getattr(torch, platform.device_type)


@pytest.fixture
def triton(module):
    return pytest.importorskip("triton")


@pytest.fixture
def capturing(platform, module):
    """Returns a graph of the function's calls."""
    if platform.device_type != "cuda":
        pytest.skip("the plugins each have graphs of their own")

    def capture(function):
        graph = module.CUDAGraph()
        with module.graph(graph):
            function()
        return graph

    return capture


class Block:
    """The row-wise half of a decoder layer, on 77 tokens."""

    def __init__(self, platform):
        torch.manual_seed(0)
        make = {"device": platform.device_type, "dtype": torch.float32}
        self.ids = torch.randint(50, (77,)).to(platform.device_type)
        self.table, self.weight = torch.randn(50, 4096, **make), torch.randn(4096, **make)
        self.x, self.out = torch.empty(77, 4096, **make), torch.empty(77, 2048, **make)

    def run(self, **stream):
        ops.embedding(self.ids, self.table, self.x, **stream)
        ops.rms_norm(self.x, self.weight, 1e-6, self.x, **stream)
        ops.silu_and_mul(self.x, self.out, **stream)

    def change(self):
        self.table.neg_()

    def check(self):
        x = self.table.cpu().double()[self.ids.cpu()]
        x = torch.nn.functional.rms_norm(x, (4096,), self.weight.cpu().double(), 1e-6)
        expected = torch.nn.functional.silu(x[:, :2048]) * x[:, 2048:]
        torch.testing.assert_close(self.out.cpu().double(), expected, rtol=1e-4, atol=1e-5)


class Decode:
    """The kernels that need scratch memory: attention over split keys, and sampling."""

    def __init__(self, platform):
        torch.manual_seed(0)
        make = {"device": platform.device_type, "dtype": torch.float16}
        self.q, self.k = torch.randn(2, 4, 1, 64, **make), torch.randn(2, 4, 1024, 64, **make)
        self.v, self.out = torch.randn_like(self.k), torch.empty_like(self.q)
        self.top_k = torch.ones(8, dtype=torch.int32, device=platform.device_type)
        self.top_p = torch.ones(8, device=platform.device_type)
        self.tokens = torch.empty_like(self.top_k)

    def run(self):
        ops.scaled_dot_product_attention(self.q, self.k, self.v, out=self.out)
        filters = self.top_k, self.top_p, None, "top_k_first", True, False
        ops.top_k_top_p_sampling_from_logits(self.out.view(8, 64), *filters, 0, 0, self.tokens)

    def change(self):
        self.v.neg_()

    def check(self):
        inputs = (x.cpu().double() for x in (self.q, self.k, self.v))
        expected = torch.nn.functional.scaled_dot_product_attention(*inputs)
        torch.testing.assert_close(self.out.cpu().double(), expected, rtol=1e-2, atol=1e-3)
        assert self.tokens.tolist() == self.out.view(8, 64).cpu().argmax(1).tolist()


@pytest.mark.parametrize("kind", [Block, Decode])
def test_calls_in_a_row(platform, kind):
    block = kind(platform)
    block.run()
    block.check()


def test_huge_scores_in_whole_blocks_of_keys(platform):
    decode = Decode(platform)
    decode.q *= 1e4
    decode.k *= 1e4
    decode.run()
    decode.check()


def test_a_pinned_argument_may_change_once_the_call_returns(platform, module):
    decode, slow = Decode(platform), torch.randn(4096, 4096, device=platform.device_type)
    decode.top_k = decode.top_k.cpu().pin_memory()
    decode.run()
    for _ in range(20):
        slow @ slow
    decode.run()
    decode.top_k.zero_()
    decode.check()


@pytest.mark.parametrize("is_named", [False, True])
def test_a_call_follows_slow_work_on_its_stream(platform, module, is_named):
    block, side = Block(platform), module.Stream()
    block.run()
    slow, table = torch.randn(4096, 4096, device=platform.device_type), -block.table
    module.synchronize()
    with module.stream(side):
        for _ in range(20):
            slow @ slow
        block.table.copy_(table)
        if not is_named:
            block.run()
    if is_named:
        before = module.current_stream()
        block.run(stream=getattr(side, f"{platform.device_type}_stream"))
        assert module.current_stream() == before
    module.synchronize()
    block.check()


@pytest.mark.parametrize("kind", [Block, Decode])
def test_calls_can_be_captured_in_a_graph(platform, capturing, kind):
    """Capture also fails if a call waits for the device."""
    block = kind(platform)
    block.run()
    graph = capturing(block.run)
    block.change()
    block.out.fill_(math.nan)
    graph.replay()
    block.check()


def test_ids_outside_the_table_give_zeros(platform, module):
    block = Block(platform)
    ops.embedding(torch.where(block.ids < 25, -(2**40), 2**40), block.table, block.x.fill_(1))
    assert not block.x.any()


def watching(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("kind", [Block, Decode])
def test_a_known_call_goes_straight_to_the_launcher(platform, triton, kind):
    if platform.name not in ("nvidia", "amd"):
        pytest.skip("a fork's kernels are launched through `JITFunction.run`")
    block = kind(platform)
    block.run()
    block.change()
    with watching(triton.JITFunction, "run") as run:
        block.run()
    block.check()
    assert not run.called


def test_a_profilers_hook_sees_each_launch(platform, triton):
    hooks, block, names = pytest.importorskip("triton.knobs").runtime, Block(platform), []
    block.run()
    block.change()
    with mock.patch.object(hooks, "launch_enter_hook", lambda x: names.append(x.get()["name"])):
        block.run()
    block.check()
    assert names == ["_gather", "_normalise", "_map_elements"]


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_known_shape_at_other_addresses_compiles_nothing(platform, triton, is_captured, request):
    ids = torch.arange(4, device=platform.device_type)
    table = torch.randn(4, 4096, device=platform.device_type)
    rows, sums = (torch.zeros(4 * 4100, device=platform.device_type) for _ in range(2))

    def call(index):
        row, total = (x[4097 * index :][:4096].view(1, -1) for x in (rows, sums))
        ops.embedding(ids[index : index + 1], table, row)
        ops.add(row, table[:1], total)

    call(0)
    with watching(triton.compiler.CompiledKernel, "__init__") as compiled:
        for index in range(1, 4):
            if is_captured:
                request.getfixturevalue("capturing")(functools.partial(call, index)).replay()
            else:
                call(index)
    assert not compiled.called
    actual = sums.cpu()[: 4 * 4097].view(4, 4097)[:, :4096]
    assert torch.equal(actual, table.cpu() + table.cpu()[:1])


def test_an_argument_on_the_host_when_the_device_is_torchs_default(platform, module):
    decode = Decode(platform)
    decode.top_k = decode.top_k.cpu()
    with torch.device(platform.device_type):
        decode.run()
    decode.check()


def test_a_call_from_a_new_thread(platform, module):
    block = Block(platform)
    block.run()
    block.change()
    module.synchronize()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(block.run).result()
    module.synchronize()
    block.check()


@pytest.mark.filterwarnings("error:add is not tuned")
def test_tuning_adds_once_in_place_and_times_once(platform, triton, monkeypatch, tmp_path):
    from infini.backends.triton import tuning

    monkeypatch.setenv("INFINI_OPS_CACHE_DIR", str(tmp_path))
    x = torch.ones(1 << 22, device=platform.device_type)
    timings = []
    for _ in range(2):
        forget_plans()
        tuning._WINNERS.clear()
        with watching(triton.testing, "do_bench") as timed:
            ops.add(x, x, x, config={"auto_tuning": {}}, implementation_index=0)
        timings.append(timed.call_count)
    assert timings[0] > 1
    assert timings[1] == 0
    assert x.cpu().unique().tolist() == [4]


def test_a_captured_call_is_not_tuned(platform, triton, capturing, monkeypatch, tmp_path):
    monkeypatch.setenv("INFINI_OPS_CACHE_DIR", str(tmp_path))
    x, config = torch.ones(5000, device=platform.device_type), {"auto_tuning": {"keys": ["n"]}}
    ops.add(x, x, x)
    capturing(lambda: ops.add(x, x, x, config=config)).replay()
    assert x.cpu().unique().tolist() == [4]
    assert not list(tmp_path.iterdir())
