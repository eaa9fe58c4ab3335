"""transformers' continuous batching gives each request what the stock model gives it alone."""

import collections
import copy
import gc
import pickle
import types
import weakref

import pytest
import torch
import transformers
import typer
from transformers.generation import continuous_batching
from transformers.generation.continuous_batching import continuous_api

import infini
from infini.contracts.attention_problem import MAX_HEAD_SIZE
from infini.integrations.acceleration import batching, decoding, paging
from tests.support import acceleration
from tests.support.acceleration import DECODERS, assert_close, make_model, tokens

WRITE, PAGED, VARLEN = paging.OPERATORS
LAYERS, NEW = 2, 7
PROMPTS = [row[:length] for row, length in zip(tokens(4, 23).tolist(), (23, 1, 14, 4), strict=True)]
SMALL = {"page_size": 4, "num_blocks": 40, "max_batch_tokens": 10, "return_logprobs": True}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_collections(monkeypatch):
    """A manager collects garbage when it stops, which takes longer than the rest of a test."""
    monkeypatch.setattr(continuous_api, "gc", types.SimpleNamespace(collect=lambda: None))


def make_pair(architecture="llama", **changes):
    if architecture == "gpt2":  # It ignores this, but transformers 5.24 sizes the cache by it.
        changes["num_key_value_heads"] = 4
    return acceleration.make_pair(architecture, **changes)


def configs(sequences=1, **changes):
    sampling = {"do_sample": True, "num_return_sequences": sequences} if sequences > 1 else {}
    return (
        transformers.GenerationConfig(max_new_tokens=NEW, eos_token_id=-1, **sampling),
        transformers.ContinuousBatchingConfig(**{**SMALL, **changes}),
    )


def generate(model, prompts=PROMPTS, sequences=1, keep=False, **changes):
    """As `generate_batch`, but with the same steps every time: all requests wait at the start."""
    manager = model.init_continuous_batching(*configs(sequences, **changes))
    manager.warmup()
    manager.background_thread_status.clear()  # One that was kept still says that it has stopped.
    manager.add_requests(prompts)
    manager.start()
    manager.stop(keep_for_next_session=keep)
    results = sorted(iter(manager.get_result, None), key=lambda result: result.request_id)
    assert [result.error for result in results] == [None] * len(prompts) * sequences
    return results


def logprobs_alone(stock, result):
    """Of every token at each generated place, from one pass with no cache."""
    assert len(result.generated_tokens) == NEW
    ids = torch.tensor([result.prompt_ids + result.generated_tokens[:-1]])
    return stock(ids).logits[0, -NEW:].double().log_softmax(-1)


def assert_as_alone(stock, results, is_greedy=True):
    for result in results:
        expected = logprobs_alone(stock, result)
        assert_close(torch.tensor(result.logprobs), expected[range(NEW), result.generated_tokens])
        assert not is_greedy or result.generated_tokens == expected.argmax(-1).tolist()


def run(model, *arguments, **keywords):
    """Returns the results, the model's keywords in each step, and the calls of each operator."""
    steps, calls = [], collections.Counter()

    def note(module, arguments, keywords, output):
        if "write_index" in keywords:
            lengths = keywords["cu_seq_lens_q"].diff().tolist()
            steps.append({**keywords, "lengths": lengths, "logits": output.logits})

    with infini.profile() as profile, model.register_forward_hook(note, with_kwargs=True):
        results = generate(model, *arguments, **keywords)
    for row in profile.rows:
        calls[row.operator] += row.calls
    return results, steps, calls


def assert_all_paged(steps, calls):
    assert calls[PAGED] + calls[VARLEN] == LAYERS * len(steps)
    assert calls[WRITE] == calls[PAGED] > 0


@slow
@pytest.mark.parametrize("positions", ["rope", "nope"])
def test_a_granite_4_whose_layers_all_attend(positions):
    layers = {"layer_types": ["full_attention"] * LAYERS, "position_embedding_type": positions}
    sizes = {"mamba_n_heads": 8, "num_local_experts": 0, "shared_intermediate_size": 70}
    stock, ours = make_pair("granitemoehybrid", **layers, **sizes)
    results, steps, calls = run(ours)
    assert_as_alone(stock, results)
    assert_all_paged(steps, calls)


QUICK = ("llama", "gemma2")


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=() if name in QUICK else slow) for name in (*DECODERS, "gpt2")],
)
def test_every_kind_of_step_runs_on_the_paged_kernel(architecture, monkeypatch):
    stock, ours = make_pair(architecture)
    for name in ("input_outputs", "utils"):
        monkeypatch.delattr(getattr(continuous_batching, name), "build_attention_mask")
    results, steps, calls = run(ours)
    assert_as_alone(stock, results)
    assert_all_paged(steps, calls)
    kinds = {(1 in step["lengths"], max(step["lengths"]) > 1) for step in steps}
    assert {(True, False), (True, True), (False, True)} <= kinds
    windowed = sum(
        "sliding" in kind for kind in DECODERS.get(architecture, {}).get("layer_types", ())
    )
    windowed = LAYERS if architecture == "mistral" else windowed
    assert calls[VARLEN] <= windowed * sum(max(step["lengths"]) > 1 for step in steps)


def test_the_layers_of_a_step_run_together(monkeypatch):
    stock, ours = make_pair("qwen3")
    runs, replay = [], decoding._Runner._replay
    monkeypatch.setattr(decoding._Runner, "_replay", lambda *a: runs.append(a[1]) or replay(*a))
    results, steps, calls = run(ours)
    assert_as_alone(stock, results)
    assert_all_paged(steps, calls)
    assert len({step.recording for step in runs}) < len(runs) == len(steps)


def test_a_shared_prefix_is_read_from_the_same_pages():
    stock, ours = make_pair()
    prompts = [PROMPTS[0][:13] + tail for tail in ([5], [6, 7], [8, 9, 10])]
    results, steps, calls = run(ours, prompts)
    assert_as_alone(stock, results)
    assert_all_paged(steps, calls)
    computed = sum(sum(step["lengths"]) for step in steps)
    assert computed <= sum(len(prompt) + NEW - 1 for prompt in prompts) - 12


@slow
@pytest.mark.parametrize("page_size", [4, 7, 256])
@pytest.mark.parametrize("window", [2, 4, 9, 16, 64])
def test_a_window_may_wrap_anywhere_in_its_pages(window, page_size):
    stock, ours = make_pair("qwen2", sliding_window=window)
    results, steps, calls = run(ours, page_size=page_size, max_batch_tokens=6 + page_size)
    assert_as_alone(stock, results)
    assert_all_paged(steps, calls)
    assert bool(calls[VARLEN]) == (window < 64)


@slow
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_requests_may_fork(architecture):
    stock, ours = make_pair(architecture)
    results, steps, calls = run(ours, sequences=2, num_blocks=80)
    assert_as_alone(stock, results, is_greedy=False)
    assert_all_paged(steps, calls)


@slow
def test_requests_may_be_evicted():
    stock, ours = make_pair()
    prompts = tokens(4, 7).tolist()
    results, steps, calls = run(ours, prompts, num_blocks=8, safety_margin=0.0, max_batch_tokens=64)
    assert sum(sum(step["lengths"]) for step in steps) > len(prompts) * (7 + NEW - 1)
    assert_as_alone(stock, results)
    assert_all_paged(steps, calls)


@slow
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt2"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_tokens_are_those_of_the_stock_batch(architecture, implementation):
    stock, ours = make_pair(architecture, attn_implementation=implementation)
    with infini.profile() as profile:
        expected, actual = (
            [each.generated_tokens for each in model.generate_batch(PROMPTS, *configs()).values()]
            for model in (stock, ours)
        )
    assert actual == expected
    assert list(map(len, actual)) == [NEW] * len(PROMPTS)
    assert PAGED in {row.operator for row in profile.rows}
    assert ours.config._attn_implementation == implementation


@slow
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    ("dtype", "quantize"),
    [(torch.bfloat16, None), (torch.float32, "q8_0"), (torch.bfloat16, "q4_0")],
)
def test_rounding_is_no_worse_than_without_batching(architecture, dtype, quantize):
    ours = make_model(architecture, hidden_size=64, intermediate_size=96, head_dim=16).to(dtype)
    infini.accelerate(ours, quantize=quantize)
    exact = infini.restore(copy.deepcopy(ours)).double()
    results, steps, calls = run(ours)
    assert_all_paged(steps, calls)
    assert bool(calls["quantized_linear"]) == bool(quantize)
    errors, errors_alone = [], []
    for result in results:
        chosen = range(NEW), result.generated_tokens
        expected = logprobs_alone(exact, result)[chosen]
        errors.append(torch.tensor(result.logprobs) - expected)
        errors_alone.append(logprobs_alone(ours, result)[chosen] - expected)
    assert torch.cat(errors).norm() <= 2 * torch.cat(errors_alone).norm()


@slow
def test_all_logits_are_near_float64():
    stock, ours = make_pair("qwen2")
    (result,), steps, _ = run(ours, PROMPTS[:1])
    logits = torch.cat([step["logits"][0] for step in steps[-NEW:]])
    assert_close(logits.double().log_softmax(-1), logprobs_alone(stock, result))


def test_a_model_generates_as_usual_afterwards_and_can_be_restored():
    stock, ours = make_pair("qwen2")
    generate(ours, keep=True)
    expected = stock.generate(tokens(), max_new_tokens=3)
    assert torch.equal(ours.generate(tokens(), max_new_tokens=3), expected)
    infini.restore(ours)
    assert batching._MARK not in vars(ours)
    with infini.profile() as profile:  # The manager that was kept has no masks of its own.
        assert_as_alone(stock, generate(ours, keep=True))
    assert not profile.rows


@slow
def test_a_manager_that_was_kept_from_before_is_accelerated_too():
    stock, ours = make_model().double(), make_model()
    generate(ours, keep=True)
    with infini.profile() as profile:
        assert_as_alone(stock, generate(infini.accelerate(ours)))
    assert PAGED in {row.operator for row in profile.rows}


@slow
@pytest.mark.parametrize("name", ["model", "model.layers.1", "model.layers.1.self_attn"])
def test_a_module_may_be_swapped_under_a_manager_that_was_kept(name):
    stock, ours = make_pair()
    generate(ours, PROMPTS[-1:], keep=True)
    ours.set_submodule(name, make_model().get_submodule(name))
    assert_as_alone(stock, generate(ours))


def _hide_first_key(module, arguments, keywords):
    mask = keywords["attention_mask"].clone()
    mask[..., 0] -= 3
    return arguments, {**keywords, "attention_mask": mask}


@slow
def test_a_hook_that_could_change_the_mask_gets_one():
    stock, ours = make_pair()
    for model in (stock, ours):
        model.model.layers[1].register_forward_pre_hook(
            lambda *call: _hide_first_key(*call) if "write_index" in call[2] else None,
            with_kwargs=True,
        )
    (actual,), _, calls = run(ours, PROMPTS[:1])
    assert_close(*(torch.tensor(each.logprobs) for each in (actual, *generate(stock, PROMPTS[:1]))))
    assert not calls[PAGED]


@slow
def test_a_hook_on_a_projection_leaves_attention_to_us():
    stock, ours = make_pair("mistral")
    for model in (stock, ours):
        model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda *call: 2 * call[2])
    results, steps, calls = run(ours)
    assert_as_alone(stock, results)
    assert_all_paged(steps, calls)


@slow
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_what_the_operators_refuse_runs_the_original_attention(implementation):
    stock, ours = make_pair("qwen2", head_dim=MAX_HEAD_SIZE + 2, attn_implementation=implementation)
    results, _, calls = run(ours)
    assert_as_alone(stock, results)
    assert not calls[PAGED] + calls[VARLEN]


@slow
def test_an_architecture_that_is_not_recognised_batches_as_before():
    stock, ours = make_pair("phi")
    results, _, calls = run(ours)
    assert_as_alone(stock, results)
    assert calls["linear"]
    assert not calls[PAGED]


@slow
@pytest.mark.skipif(batching.transformers_version() < (5, 27), reason="it sizes caches otherwise")
def test_the_memory_that_transformers_takes_by_default_all_goes_to_the_cache(monkeypatch):
    machine = torch.device("cpu"), 128 << 20, 0, 0
    monkeypatch.setattr(continuous_api, "get_device_and_memory_breakdown", lambda: machine)

    def capacity(model):
        with model.continuous_batching_context_manager() as manager:
            manager.add_request(PROMPTS[0], max_new_tokens=NEW, eos_token_id=-1)
            generated = manager.get_result(timeout=600).generated_tokens
            return manager.batch_processor.cache.max_single_request_tokens, generated

    (room, expected), (our_room, actual) = map(capacity, (make_model(), make_pair()[1]))
    assert actual == expected
    assert our_room > 10 * room


@slow
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_batches_by_itself(clone):
    stock, ours = make_pair()
    generate(ours)
    original, ours = weakref.ref(ours), clone(ours)
    gc.collect()
    assert original() is None
    results, steps, calls = run(ours)
    assert_as_alone(stock, results)
    assert_all_paged(steps, calls)


def test_a_manager_keeps_a_temporary_model_alive():
    # In an assertion, pytest would hold the model.
    manager = make_pair()[1].init_continuous_batching(*configs())
    assert type(manager.model) is batching._ModelView
    assert manager.model.config.vocab_size


@slow
def test_a_manager_that_is_started_again_under_eager_gets_masks():
    stock, ours = make_pair("gpt2", attn_implementation="eager")
    manager = ours.init_continuous_batching(*configs())
    manager.start()
    manager.stop()
    assert ours.config._attn_implementation == "eager"
    manager.start()
    manager.add_requests(PROMPTS)
    results = [manager.get_result(timeout=600) for _ in PROMPTS]
    manager.stop()
    assert_as_alone(stock, results)


@slow
def test_a_compiled_batch_is_left_to_transformers():
    _, ours = make_pair()
    assert ours.init_continuous_batching(*configs(default_compile_level=1)).model is ours


@slow
@pytest.mark.skipif(batching.transformers_version() < (5, 25), reason="its server has no loader")
def test_the_server_loads_accelerated_models(tmp_path, monkeypatch):
    from infini.integrations.acceleration import serve

    stock = make_model(hidden_size=64)
    stock.save_pretrained(tmp_path)
    servers = []
    monkeypatch.setattr(serve.serve, "is_serve_available", lambda: True)
    monkeypatch.setattr(serve.serve.Serve, "run", lambda server: servers.append(server))
    command = typer.Typer()
    command.command()(serve.Serve)
    command([str(tmp_path), "--quantization", "q8_0"], standalone_mode=False)

    load = pickle.loads(pickle.dumps(servers[0].loader.load_model_and_processor))
    monkeypatch.setattr(type(servers[0].loader._loader), "load_processor", lambda *_: None)
    ours, _ = load(f"{tmp_path}@main")
    _, steps, calls = run(ours)
    assert_all_paged(steps, calls)
    assert calls["quantized_linear"]
