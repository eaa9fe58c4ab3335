"""A recorded step against the same forward pass run afresh. None of this needs vLLM."""

import itertools
import random

import pytest
import torch

import infini
from infini import ops
from infini.integrations.vllm import kernels, linear, steps  # noqa: F401


@pytest.fixture(autouse=True)
def _inference_mode():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def replays_rightly(forward, *inputs, arena=None):
    step = steps.Step(lambda: forward(*inputs), arena or steps.Arena())
    assert step.obstacle is None
    for _ in range(2):
        for tensor in inputs:
            tensor.copy_(torch.randn(tensor.shape))
        torch.testing.assert_close(step.replay(), forward(*inputs), rtol=0, atol=0)
    return step


def silu(x):
    steps.run(ops.silu, x, out=(out := torch.empty_like(x)))
    return out


def test_a_replay_mixes_our_operators_with_torchs_and_runs_none_of_the_models_python():
    weight, passes = infini.quantize(torch.randn(64, 32), "f32"), []

    def forward(x):
        passes.append(None)
        first, second = linear.multiply(x, weight, None).split(32, dim=1)
        y = silu(first.t().reshape(-1, 3).t()).tanh_() + second
        y[:, 4:8] = torch.tensor([1.0, 2, 3, 4]).add_(1)
        return y, y.sort(dim=1).indices[:, torch.arange(2)]

    replays_rightly(forward, torch.randn(3, 32))
    assert len(passes) == 3


def test_an_operator_that_is_called_directly_is_replayed_too():
    replays_rightly(lambda x: ops.silu(x.cos()).sin(), torch.randn(2, 8))


def test_a_python_function_is_kept_whole():
    def double(x):
        x.numpy()[:] *= 2
        steps.run(ops.relu, x, out=x)

    def forward(x):
        steps.run(double, y := x.cos())
        return y + 1

    replays_rightly(forward, torch.randn(5))


def test_a_tensor_that_the_model_keeps_is_written_where_it_is():
    kept, x = {}, torch.randn(64)

    def forward():
        kept["state"] = silu(x.cos())
        return silu(silu(kept["state"].sin()))

    step = steps.Step(forward, steps.Arena())
    x.normal_()
    step.replay()
    torch.testing.assert_close(kept["state"], torch.nn.functional.silu(x.cos()))


@pytest.mark.parametrize("seed", range(8))
def test_steps_that_share_an_arena_never_overwrite_a_live_tensor(seed):
    def forward(x):
        draw, live = random.Random(seed), [x]
        for _ in range(40):
            first, second = draw.choice(live), draw.choice(live)
            count = draw.randint(1, min(len(first), len(second)))
            made = [first[:count] * second[-count:], torch.cat((first, second))[:300].sin()]
            live.append(draw.choice([*made, silu(first), first.double().cos().float()]))
            if len(live) > 4:
                live.pop(draw.randrange(len(live)))
        return torch.cat(live)

    arena, small = steps.Arena(), torch.randn(7)
    first = replays_rightly(forward, small, arena=arena)
    replays_rightly(forward, torch.randn(200), arena=arena)
    assert torch.equal(first.replay(), forward(small))


def test_the_memory_of_a_step_does_not_grow_with_its_layers():
    def memory(layers):
        def forward(x=torch.randn(1024)):  # noqa: B008
            for _ in range(layers):
                x = x + silu(x)
            return x

        steps.Step(forward, arena := steps.Arena())
        return arena.reserve(0).nbytes()

    assert 0 < memory(30) == memory(4)


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda x: x * x.sum().item(), "_local_scalar_dense"),
        (lambda x: x if x.sum() > 0 else -x, "_local_scalar_dense"),
        (lambda x: x * x.tolist()[0], "tolist"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "numpy"),
        (lambda x: torch.tensor([x[0], x[1]]), "tensor on a list"),
        (lambda x: x.new_tensor(data=[(1, x[1])]), "new_tensor on a list"),
        (lambda x: x[x > 0], "index"),
        (lambda x: x.nonzero(), "nonzero"),
        (lambda x: x * torch.equal(x, x), "equal"),
    ],
)
def test_a_step_that_reads_values_is_right_and_not_replayable(read, name):
    x = torch.randn(6)
    step = steps.Step(lambda: read(silu(x)), steps.Arena())
    assert name in step.obstacle
    assert torch.equal(step.result, read(silu(x)))


def test_a_step_that_raises_leaves_no_recording_open():
    with pytest.raises(ValueError, match="silu"):
        steps.Step(lambda: steps.run(ops.silu, torch.ones(2), out=torch.ones(3)), steps.Arena())
    assert not steps.is_recording()


_TRANSLATED = {
    "add": lambda x, y: x + y[:1],
    "add in place": lambda x, y: x.clone().add_(y),
    "Gemma's weight": lambda x, y: x.float() + 1.0,
    "mul": lambda x, y: x * y,
    "scale": lambda x, y: x * 0.22,
    "scale in place": lambda x, y: (x + y).mul_(-1 / 3),
    "clone": lambda x, y: x.t().contiguous(),
    "widen": lambda x, y: x.t().to(torch.float32, copy=True),
    "narrow": lambda x, y: x.to(torch.bfloat16, copy=True),
    "embedding": lambda x, y, ids=torch.tensor([[2, 0]]): torch.embedding(x, ids),  # noqa: B008
}


@pytest.mark.parametrize(
    ("name", "dtype"), list(itertools.product(_TRANSLATED, (torch.bfloat16, torch.float32)))
)
def test_torchs_common_operators_are_replayed_as_ours_with_the_same_bits(name, dtype):
    step = replays_rightly(_TRANSLATED[name], *torch.randn(2, 4, 50, dtype=dtype))
    with infini.profile() as ours, torch.profiler.profile() as theirs:
        step.replay()
    assert ours.rows
    assert not [event.name for event in theirs.events() if event.name.startswith("aten::")]


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, y: torch.add(x, y, alpha=3),
        lambda x, y: x + y.double(),
        lambda x, y: x.bfloat16() * y[0, 0],
        lambda x, y: x.bfloat16() + 0.3,
        lambda x, y: (z := x + y).mul_(z),
        lambda x, y: (z := x + y)[:, 0].add_(z[:, 1]),
        lambda x, y: x.to(torch.int32) * 0.5,
    ],
)
def test_calls_that_only_look_like_those_stay_right(forward):
    replays_rightly(forward, *torch.randn(2, 4, 9))


def test_vllms_rotation_is_recorded_as_our_kernel():
    positions, table = torch.tensor([3, 1]), torch.randn(4, 8)

    def forward(x):
        torch.ops._C.rotary_embedding(positions, y := x.clone(), None, 8, table, True)
        return y

    step = replays_rightly(forward, torch.randn(2, 16))
    with torch.profiler.profile() as seen:
        step.replay()
    assert {event.name for event in seen.events()} == {"infini::cast", "infini::rotary_embedding"}
