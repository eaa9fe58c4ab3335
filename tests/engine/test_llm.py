import io
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import infini
from infini.core import memory
from infini.engine import progress, runner
from tests.support.models import edit_json, save_model
from tests.support.processes import WITHOUT_TORCH, run_python

CONTEXT = 128
PROMPTS = ["Hello", "a" * 40, "a" * 40 + "b", [7, 8, 9]]
DRAWN = {"temperature": 1.5, "seed": 1, "max_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_model(folder, max_position_embeddings=CONTEXT)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


@pytest.fixture(scope="module")
def llm(original):
    return infini.LLM(original[0])


@pytest.fixture(scope="module")
def tight(original):
    """Its KV cache holds one long sequence."""
    return infini.LLM(original[0], kv_cache_tokens=80)


@pytest.fixture(scope="module")
def tokenizer(original):
    return Tokenizer.from_file(str(original[0] / "tokenizer.json"))


@pytest.fixture
def fed(monkeypatch):
    """The tokens of each step."""
    counts, forward = [], runner.Runner.forward

    def counting(self, chunks):
        counts.append(sum(len(chunk.tokens) for chunk in chunks))
        forward(self, chunks)

    monkeypatch.setattr(runner.Runner, "forward", counting)
    return counts


def joined(pieces, count):
    texts, tokens, reasons = [""] * count, [[] for _ in range(count)], [None] * count
    for piece in pieces:
        assert reasons[piece.request] is None
        texts[piece.request] += piece.text
        tokens[piece.request] += piece.token_ids
        reasons[piece.request] = piece.finish_reason
    return list(zip(texts, tokens, reasons, strict=True))


def answers(results):
    return [(each.text, each.token_ids, each.finish_reason) for each in results]


def assert_is_idle(llm):
    llm.generate("?", max_tokens=1)
    pool = llm._engine.scheduler.pool
    assert pool.available == pool.size


@pytest.mark.smoke
@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_tokens_are_those_of_transformers(penalty, llm, original, tokenizer):
    results = llm.generate(PROMPTS, max_tokens=12, repetition_penalty=penalty)
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids = tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt
        expected = original[1].generate(
            torch.tensor([ids]), max_new_tokens=12, repetition_penalty=penalty
        )
        assert result.prompt_token_ids + result.token_ids == expected[0].tolist()
        assert result.text == tokenizer.decode(result.token_ids)
        assert result.finish_reason == ("stop" if result.token_ids[-1] == 257 else "length")


def test_logits_are_those_of_transformers(llm, original):
    ids = np.random.default_rng(0).integers(260, size=CONTEXT)
    with torch.no_grad():
        expected = original[1](torch.tensor(ids[None])).logits[0].numpy()
    for _ in range(2):  # The second time, the prefix is in the cache.
        actual = llm.logits(ids)
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * abs(expected).max())


def test_log_probabilities_are_those_of_transformers_before_any_setting(llm, original):
    counts, settings = [None, 0, 3, 10**9], DRAWN | {"top_k": 5, "repetition_penalty": 1.5}
    without, *results = llm.generate(PROMPTS, logprobs=counts, **settings)
    assert without.logprobs is without.top_logprobs is None
    for result, count in zip(results, counts[1:], strict=True):
        ids = torch.tensor([result.prompt_token_ids + result.token_ids])
        with torch.no_grad():
            rows = original[1](ids).logits[0, -len(result.token_ids) - 1 : -1].log_softmax(-1)
        fields = rows, result.token_ids, result.logprobs, result.top_logprobs
        for row, token, own, best in zip(*fields, strict=True):
            assert own == pytest.approx(row[token].item(), abs=1e-4)
            assert [*best.values()] == pytest.approx(row[[*best]].tolist(), abs=1e-4)
            assert [*best.values()] == pytest.approx(sorted(row.tolist())[::-1][:count], abs=1e-4)
    pieces = list(llm.generate(PROMPTS[2], logprobs=3, stream=True, **settings))
    assert [each for piece in pieces for each in piece.top_logprobs] == results[1].top_logprobs
    assert [each for piece in pieces for each in piece.logprobs] == results[1].logprobs


def test_prompts_come_in_many_forms(llm):
    ids = [5, 6, 7]
    (expected,) = llm.generate(ids, max_tokens=3)
    for one in (tuple(ids), np.array(ids), torch.tensor(ids), range(5, 8), [*np.int32(ids)]):
        assert llm.generate(one, max_tokens=3) == [expected]
        assert llm.generate((one, one), max_tokens=np.int64(3)) == [expected] * 2
    assert llm.generate(np.array([ids, ids]), max_tokens=np.array([3, 3])) == [expected] * 2
    assert llm.generate(np.array(["a", "b"]), max_tokens=2) == llm.generate(
        ["a", "b"], max_tokens=2
    )
    assert llm.generate([]) == llm.chat([]) == list(llm.generate([], stream=True)) == []


def test_each_request_may_have_its_own_settings(llm):
    settings = {
        "max_tokens": [5, 9, 20, 7],
        "temperature": (0, 2.0, None, 1),
        "top_k": [None, 0, 3, 9],
        "top_p": np.array([1, 0.9, 0.8, 1]),
        "min_p": [0, 0.1, 0, 0],
        "repetition_penalty": [1, 1.5, 1, 1],
        "presence_penalty": [2, 0, 0, 0],
        "frequency_penalty": [0, 0, 1, 0],
        "seed": [1, 2, 3, 2**64 - 1],
        "stop": [None, "z", ["y", "x"], []],
        "ignore_eos": [True, False, None, True],
    }
    alone = [
        llm.generate([prompt], **{name: values[index] for name, values in settings.items()})[0]
        for index, prompt in enumerate(PROMPTS)
    ]
    assert llm.generate(PROMPTS, **settings) == alone


def test_a_request_with_no_seed_gets_its_own(llm):
    first, second = llm.generate(["a", "a"], **DRAWN | {"seed": None})
    assert first.token_ids != second.token_ids
    first, second = llm.generate(["a", "a"], **DRAWN)
    assert first == second


def test_the_pieces_make_the_result_and_end_before_a_stop_string(llm):
    whole = llm.generate(PROMPTS, **DRAWN)
    assert joined(llm.generate(PROMPTS, stream=True, **DRAWN), 4) == answers(whole)
    stops = [[each.text[8:11], each.text[-2:] + "never"] for each in whole]
    cut = llm.generate(PROMPTS, stop=stops, **DRAWN)
    for result, full, (stop, _) in zip(cut, whole, stops, strict=True):
        assert (result.text, result.finish_reason) == (full.text.partition(stop)[0], "stop")
        assert result.token_ids == full.token_ids[: len(result.token_ids)] != full.token_ids
    assert joined(llm.generate(PROMPTS, stream=True, stop=stops, **DRAWN), 4) == answers(cut)
    assert llm.generate(PROMPTS, stop=[begun for _, begun in stops], **DRAWN) == whole


def test_it_stops_at_the_end_tokens_of_the_config_and_of_the_tokenizer(llm, folder, tokenizer):
    settings = DRAWN | {"ignore_eos": False, "seed": [1, 2]}
    first, second = (each.token_ids for each in llm.generate(["a", "a"], **settings))
    edit_json(folder / "generation_config.json", eos_token_id=first[2])
    edit_json(folder / "tokenizer_config.json", eos_token=tokenizer.id_to_token(second[3]))
    changed = infini.LLM(folder)
    assert answers(changed.generate(["a", "a"], **settings)) == [
        (tokenizer.decode(first[:2]), first[:3], "stop"),
        (tokenizer.decode(second[:3]), second[:4], "stop"),
    ]
    assert len(changed.generate("a", **DRAWN)[0].token_ids) == DRAWN["max_tokens"]


def test_the_defaults_are_the_models(llm, folder):
    stated = {"temperature": 3.0, "top_p": 0.9, "repetition_penalty": 1.2}
    edit_json(folder / "generation_config.json", do_sample=True, max_new_tokens=20, **stated)
    expected = llm.generate("a", seed=1, max_tokens=20, top_k=50, **stated)
    assert infini.LLM(folder).generate("a", seed=1) == expected


def test_a_chat_goes_through_the_template(llm):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    expected = llm.generate(["<s>[Hi]", "<s>[Hi][Ho]"], **DRAWN)
    assert llm.chat(messages[:1], **DRAWN) == expected[:1]
    assert joined(llm.chat([messages[:1], messages], stream=True, **DRAWN), 2) == answers(expected)


def test_generation_ends_with_the_context_or_the_kv_cache(llm, tight):
    for model, room in ((llm, CONTEXT), (tight, 80)):
        (result,) = model.generate([1] * 70, max_tokens=10**30, ignore_eos=True)
        assert (len(result.token_ids), result.finish_reason) == (room - 70, "length")
    with pytest.raises(ValueError, match="80 tokens, the size of the KV cache; `kv_cache_tokens`"):
        tight.generate([1] * 80)


def test_a_huge_context_allocates_nothing_by_itself(llm, folder):
    edit_json(folder / "config.json", max_position_embeddings=2**30)
    assert infini.LLM(folder).generate(PROMPTS, **DRAWN) == llm.generate(PROMPTS, **DRAWN)


def test_under_a_ulimit_the_kv_cache_fits_what_the_weights_have_left(llm, original, monkeypatch):
    monkeypatch.setattr(memory, "limit", lambda: 1 << 30)
    monkeypatch.setattr(memory, "has_room", lambda size, unwritten=0: size <= 64 * memory.MIB)
    limited = infini.LLM(original[0])
    assert limited.generate(PROMPTS, **DRAWN) == llm.generate(PROMPTS, **DRAWN)


def test_a_prefix_is_computed_once(llm, fed):
    stem = list(range(100, 164))
    llm.generate([[*stem, 1], [*stem, 2]], max_tokens=1)
    llm.generate([*stem, 3], max_tokens=1)
    assert fed == [66, 1]


@pytest.mark.parametrize(
    ("prompts", "settings", "error", "message"),
    [
        (["a", ""], {}, ValueError, "request 1: the prompt is empty"),
        (["a", [1] * CONTEXT], {}, ValueError, "request 1: the prompt has 128 tokens"),
        (["a", [1, 260]], {}, ValueError, "request 1: token 1 .* from 0 to 259, got 260"),
        ([-1], {}, ValueError, "request 0: token 0 .* got -1"),
        ([10**5000], {}, ValueError, "request 0: token 0 .* got a huge int"),
        (["a", [1.0]], {}, TypeError, "request 1: token 0 .* int, got 1.0"),
        ([True], {}, TypeError, "request 0: token 0 .* int, got True"),
        (["a", None], {}, TypeError, "request 1: .* got NoneType"),
        (b"a", {}, TypeError, "`prompts` needs a string, .* got bytes"),
        (["a", "b"], {"top_p": [1, 2]}, ValueError, "request 1: `top_p` needs .* got 2"),
        (["a", "b"], {"temperature": np.nan}, ValueError, "request 0 and .* `temperature`"),
        (["a", "b"], {"seed": [1]}, ValueError, "`seed` .* each of the 2 requests, got 1"),
        (["a", "b"], {"max_tokens": [1, 0]}, ValueError, "request 1: `max_tokens` .* got 0"),
        (["a", "b"], {"stop": [["a"], [""]]}, ValueError, "request 1: `stop` .* not empty"),
        ("a", {"stop": [[1]]}, TypeError, "request 0: `stop` needs a string"),
        ("a", {"max_tokens": 2.0}, TypeError, "request 0: `max_tokens` needs an int"),
        ("a", {"ignore_eos": "no"}, TypeError, "request 0: `ignore_eos` needs True or False"),
        ("a", {"logprobs": True}, TypeError, "request 0: `logprobs` needs an int"),
        ("a", {"logprobs": -1}, ValueError, "request 0: `logprobs` needs to be at least 0"),
        ("a", {"max_token": 1}, TypeError, "`max_token` is not a setting; did you mean"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_before_any_work(prompts, settings, error, message, llm, fed):
    for stream in (False, True):
        with pytest.raises(error, match=f"^generate: {message}"):
            llm.generate(prompts, stream=stream, **settings)
    assert not fed


def test_a_huge_text_is_refused_without_encoding_all_of_it(llm, monkeypatch):
    monkeypatch.setattr(memory, "has_room", lambda size, unwritten=0: size <= 64 * memory.MIB)
    with pytest.raises(ValueError, match="request 1: the prompt has over 4352 tokens"):
        llm.generate(["a", "word " * 10**6])


def test_a_long_text_of_few_tokens_is_encoded_whole(folder, tokenizer):
    longer, word = Tokenizer.from_str(tokenizer.to_str()), "x" * 1000
    longer.add_tokens([word])
    longer.save(str(folder / "tokenizer.json"))
    (result,) = infini.LLM(folder).generate(word * 100, max_tokens=1)
    assert result.prompt_token_ids == [258] * 100


def test_other_bad_arguments_are_named(llm, folder):
    for name, value in {
        "dtype": "int8",
        "quantize": 4,
        "kv_cache": [],
        "kv_cache_tokens": 0,
    }.items():
        with pytest.raises(ValueError, match=f"LLM: `{name}` needs"):
            infini.LLM(folder, **{name: value})
    with pytest.raises(TypeError, match="LLM: `model` needs"):
        infini.LLM(None)
    with pytest.raises(MemoryError, match="for the KV cache"):
        infini.LLM(folder, kv_cache_tokens=10**30)
    with pytest.raises(TypeError, match="chat: `messages` needs"):
        llm.chat("Hello")
    with pytest.raises(TypeError, match="chat: conversation 1 needs"):
        llm.chat([[{"role": "user", "content": "a"}], "b"])
    with pytest.raises(ValueError, match=r"chat: conversation 0 needs .* got \['role', 'text'\]"):
        llm.chat([{"role": "user", "text": "a"}])
    with pytest.raises(ValueError, match=r"chat: conversation 0 needs .* got \['role'\]"):
        llm.chat([{"role": "user", "content": None}])
    with pytest.raises(ValueError, match=r"LLM: .*missing.gguf"):
        infini.LLM(folder / "missing.gguf")
    with pytest.raises(TypeError, match=r"logits: .* token ids, got str"):
        llm.logits("Hello")
    with pytest.raises(ValueError, match="logits: the prompt has 129 tokens"):
        llm.logits([1] * 129)


def test_logits_that_are_not_finite_are_an_error_of_their_request(llm, folder):
    weights = load_file(path := folder / "model.safetensors")
    weights["model.embed_tokens.weight"][200] = torch.nan
    save_file(weights, path)
    damaged = infini.LLM(folder, kv_cache_tokens=48)
    with pytest.raises(ValueError, match="request 1: the logits are not finite"):
        damaged.generate([[1], [200] * 15])
    with pytest.raises(ValueError, match="logits: the logits are not finite"):
        damaged.logits([200] * 48)
    assert damaged.generate([1, 2], max_tokens=5) == llm.generate([1, 2], max_tokens=5)


def test_an_abandoned_stream_frees_its_pages(tight):
    tight.generate(PROMPTS, stream=True)
    for end in (lambda streams: streams[0].close(), list.clear):
        streams = [tight.generate(PROMPTS, stream=True, **DRAWN)]
        next(streams[0])
        end(streams)
        assert_is_idle(tight)


def test_streams_and_calls_interleave_in_a_tight_cache(llm, tight):
    expected = answers(llm.generate(PROMPTS, **DRAWN))
    first, second = (tight.generate(PROMPTS, stream=True, **DRAWN) for _ in range(2))
    pairs = []
    for pair in zip(first, second, strict=True):
        pairs.append(pair)
        if len(pairs) % 40 == 0:
            assert answers(tight.generate(PROMPTS, **DRAWN)) == expected
            assert np.array_equal(tight.logits([3] * 80), llm.logits([3] * 80))
    assert [joined(pieces, 4) for pieces in zip(*pairs, strict=True)] == [expected] * 2
    assert_is_idle(tight)


def test_threads_take_turns(llm, tight):
    def ask(seed, model=tight):
        return model.generate(PROMPTS, **DRAWN | {"seed": seed})

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(8))) == [ask(seed, llm) for seed in range(8)]


def test_it_works_inside_a_callers_recording(llm):
    with infini.record():
        inside = llm.generate(PROMPTS, **DRAWN)
    assert inside == llm.generate(PROMPTS, **DRAWN)


def interrupted(call, point):
    """Presses Ctrl-C where Python looks for signals, and returns how many such points it passed."""
    passed = 0

    def profile(frame, event, argument):
        nonlocal passed
        if event in ("call", "c_return") and "infini/engine" in frame.f_code.co_filename:
            passed += 1
            if passed == point:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        assert passed == point
    finally:
        sys.setprofile(None)
    return passed


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_leaves_the_llm_and_an_open_stream_working(llm, tight):
    rng, few = random.Random(0), DRAWN | {"max_tokens": 3}
    other = [[9] * 31, [8] * 15]
    expected_of_other = answers(llm.generate(other, **few))

    def trial(point):
        stem = rng.choices(range(256), k=31)
        prompts = [stem, [*stem[:20], 1], stem[1:]]
        stream = tight.generate(other, stream=True, **few)
        pieces = [next(stream)]
        points = interrupted(lambda: tight.generate(prompts, **few), point)
        interrupted(lambda: tight.generate(prompts, **few), rng.randrange(1, 150))
        assert tight.generate(prompts, **few) == llm.generate(prompts, **few)
        assert joined([*pieces, *stream], 2) == expected_of_other
        assert_is_idle(tight)
        return points

    trial(None)
    points = trial(None)
    for point in rng.sample(range(1, points), 150):
        trial(point)


def test_only_a_long_job_on_a_terminal_shows_progress(llm, monkeypatch):
    def shown(is_terminal, **settings):
        monkeypatch.setattr(sys, "stderr", errors := io.StringIO())
        errors.isatty = lambda: is_terminal
        list(llm.generate(PROMPTS, **DRAWN, **settings))
        return errors.getvalue()

    monkeypatch.setattr(progress, "_DELAY_SECONDS", 1000)
    assert not shown(True)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    assert "/4 [" in shown(True)
    assert not shown(False)
    assert not shown(True, stream=True)


def test_it_needs_no_torch_and_names_a_missing_extra(original):
    program = f"import infini; llm = infini.LLM(path := {str(original[0])!r}, draft=path)\n"
    program += (
        "print(len(llm.generate('a', max_tokens=9, ignore_eos=True, logprobs=2)[0].logprobs))"
    )
    assert run_python(WITHOUT_TORCH + program)[0] == "9"
    program = "import sys; sys.modules['tokenizers'] = None; from infini import *; LLM('a/b')"
    assert "LLM needs the package tokenizers" in run_python(program, status=1)[1]
