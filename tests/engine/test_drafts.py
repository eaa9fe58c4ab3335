"""A draft changes no token, and is computed as well as its model can."""

import itertools
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import infini
from infini.engine.drafts.lookup import Lookup, latest_match
from infini.engine.drafts.model import DraftModel
from infini.engine.drafts.policy import Policy
from infini.engine.loop import Engine
from infini.engine.requests import Request
from infini.engine.results import collect
from infini.engine.runner import Runner
from infini.engine.sampler import Sampling
from tests.engine.test_llm import assert_is_idle, interrupted
from tests.support.models import GRANITE_4, LONGROPE, edit_json, save_model

GREEDY = {"max_tokens": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    return infini.LLM(folder)


def changed(folder, to, change):
    weights = load_file(path := shutil.copytree(folder, to) / "model.safetensors")
    change(weights)
    save_file(weights, path)
    return to


def add_noise(weights):
    head = weights["lm_head.weight"]
    head += 0.05 * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def whims(monkeypatch):
    """Takes the place of the clock in deciding how many drafts are made and checked."""
    rng, begin = random.Random(0), Policy.begin

    def begin_after_the_first_step(self, sequences):
        return begin(self, sequences) or self._batches.costs.steps > 0

    def worth_a_round(self, open, rows, debt=0):
        return [each for each in open if len(each.tokens) < each.limit and rng.random() < 0.8]

    def choose(self, proposals):
        room = self._max_rows - len(proposals)
        for each in proposals:
            each.checked = min(max(len(each.tokens) - (rng.random() < 0.2), 0), room)
            room -= each.checked

    monkeypatch.setattr(Policy, "begin", begin_after_the_first_step)
    monkeypatch.setattr(Policy, "worth_a_round", worth_a_round)
    monkeypatch.setattr(Policy, "choose", choose)


def draw_requests(rng, count=8):
    stem = rng.choices(range(256), k=9) * 9
    return [
        Request(
            stem[: rng.choice([1, 15, 16, 33, 70])] + [7] * rng.randint(0, 1),
            Sampling(
                rng.choice([0, 0, 0.5, 1.5]),
                top_p=0.9,
                repetition_penalty=rng.choice([1, 1.2]),
                frequency_penalty=rng.choice([0, -0.5]),
                seed=rng.randrange(100),
            ),
            max_tokens=rng.randint(1, 45),
            stop=rng.choice([(), ("a", "Z")]),
            ignore_eos=rng.random() < 0.5,
            logprobs=rng.choice([None, 2]),
        )
        for _ in range(count)
    ]


def run(engine, requests):
    return collect([request.prompt for request in requests], engine.stream(requests))


@pytest.mark.parametrize("source", ["similar", "lookup", "LongRoPE"])
def test_no_draft_and_no_schedule_changes_a_result(source, folder, tmp_path, whims):
    if source == "LongRoPE":
        save_model(folder := tmp_path / "main", "phi3", rope_parameters=LONGROPE)
    similar = changed(folder, tmp_path / "draft", add_noise)
    llm, rng = infini.LLM(folder, draft=similar), random.Random(source)
    model, draft = llm._engine.runner.model[:2], llm._engine.speculator.drafter.runner.model[:2]
    requests, text = draw_requests(rng, 12), llm._engine.text
    expected = run(Engine(Runner(*model, 200), text, 0), requests)
    kept = checked = 0
    for pages, tokens, sequences in [(200, 64, 16), (8, 37, 9), (12, 5, 4)]:
        drafter = DraftModel(Runner(*draft, pages, "auto", tokens, sequences), 260, 0.1)
        runner = Runner(*model, pages, "auto", tokens, sequences)
        engine = Engine(runner, text, pages, drafter=Lookup() if source == "lookup" else drafter)
        for _ in range(2):
            order = rng.sample(range(len(requests)), len(requests))
            assert run(engine, [requests[i] for i in order]) == [expected[i] for i in order]
        assert engine.scheduler.pool.available == pages
        kept, checked = kept + engine.speculator.kept, checked + engine.speculator.checked
    assert 10 < kept < checked


def test_a_model_that_drafts_for_itself_is_never_wrong(plain, whims):
    """So its cache is right, through shared, reused and lost pages, and it draws with the seed."""
    model, rng = plain._engine.runner.model[:2], random.Random(1)
    for pages in (9, 200):
        drafter = DraftModel(Runner(*model, pages, "auto", 37, 16), 260, 0.1)
        engine = Engine(Runner(*model, pages, "auto", 37, 16), plain._engine.text, 3, 0, drafter)
        for _ in range(3):
            run(engine, [each._replace(stop=(), ignore_eos=True) for each in draw_requests(rng)])
        assert engine.speculator.kept == engine.speculator.checked > 100


@pytest.fixture
def watched(folder, monkeypatch):
    """An `LLM`, and the sizes of the chunks that its draft model computes."""
    llm, fed = infini.LLM(folder, draft=folder), []
    runner, forward = llm._engine.speculator.drafter.runner, Runner.forward

    def counting(self, chunks):
        fed.extend(len(chunk.tokens) for chunk in chunks if self is runner)
        forward(self, chunks)

    monkeypatch.setattr(Runner, "forward", counting)
    return llm, fed


def test_the_draft_model_reads_a_long_prompt_only_for_a_long_answer(watched, monkeypatch):
    llm, fed = watched
    llm._engine.speculator._policy._cost_share = 0.1
    monkeypatch.setattr(Runner, "clock", staticmethod(itertools.count().__next__))
    stream = llm.generate([5] * 900, max_tokens=100, ignore_eos=True, stream=True)
    assert len(list(itertools.islice(stream, 5))) == 5
    assert not fed
    list(stream)
    assert sum(fed) > 900


def test_the_draft_model_computes_a_shared_prefix_once(watched, whims):
    llm, fed = watched
    for token in range(3):
        llm.generate([5] * 160 + [token], max_tokens=10, ignore_eos=True)
    assert 160 < sum(fed) < 220


@pytest.mark.parametrize(
    "sizes", [{"vocab_size": 258}, {"vocab_size": 900}, {"max_position_embeddings": 30}], ids=str
)
def test_a_draft_may_have_other_padding_or_a_shorter_context(sizes, folder, plain, tmp_path, whims):
    save_model(tmp_path, **sizes)
    llm, settings = infini.LLM(folder, draft=tmp_path), GREEDY | {"repetition_penalty": 1.1}
    assert llm.generate([259, 1, 258], **settings) == plain.generate([259, 1, 258], **settings)
    assert llm._engine.speculator.checked


def test_logits_that_are_not_finite_matter_only_where_plain_decoding_meets_them(
    folder, plain, tmp_path, whims
):
    (expected,) = plain.generate([1], **GREEDY)

    def damage(weights):
        unused = sorted({*range(2, 260)} - {*expected.token_ids})
        weights["model.embed_tokens.weight"][unused] = torch.nan

    damaged = changed(folder, tmp_path / "damaged", damage)
    similar = changed(folder, tmp_path / "similar", add_noise)
    for model, draft in ((damaged, similar), (folder, changed(similar, tmp_path / "both", damage))):
        llm = infini.LLM(model, draft=draft)
        assert llm.generate([1], **GREEDY) == [expected]
    with pytest.raises(ValueError, match="request 0: the logits are not finite"):
        infini.LLM(damaged, draft=similar).generate([1], **GREEDY, temperature=9, seed=0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_leaves_drafts_working(folder, plain, whims):
    llm, rng = infini.LLM(folder, draft=folder, kv_cache_tokens=80), random.Random(0)
    few = GREEDY | {"max_tokens": 9}
    points = interrupted(lambda: llm.generate([[3] * 20, [4]], **few), None)
    for point in rng.sample(range(1, points), 40):
        prompts = [rng.choices(range(256), k=20), [4]]
        interrupted(lambda prompts=prompts: llm.generate(prompts, **few), point)
        assert llm.generate(prompts, **few) == plain.generate(prompts, **few)
    assert_is_idle(llm)


def test_another_vocabulary_is_refused_at_load(folder, tmp_path):
    path = shutil.copytree(folder, draft := tmp_path / "draft") / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    path.write_text(tokenizer.to_str().replace("</s>", "<end>"))
    with pytest.raises(
        ValueError, match=r"LLM: the draft .* token 257 is '<end>' in it and '</s>'"
    ):
        infini.LLM(folder, draft=draft)
    tokenizer.add_tokens(["more"])
    tokenizer.save(str(path))
    with pytest.raises(ValueError, match="token 258 is 'more' in it and missing in the model"):
        infini.LLM(folder, draft=draft)
    edit_json(draft / "config.json", model_type="bert")
    with pytest.raises(ValueError, match=r"LLM: .*draft.*bert"):
        infini.LLM(folder, draft=draft)
    with pytest.raises(TypeError, match="LLM: `draft` needs a string or a path, got bool"):
        infini.LLM(folder, draft=True)


def test_recurrent_layers_turn_drafts_off(folder, tmp_path):
    save_model(tmp_path, GRANITE_4)
    for model, draft in ((tmp_path, "lookup"), (folder, tmp_path)):
        with pytest.warns(UserWarning, match="drafts are turned off: .* recurrent") as caught:
            assert infini.LLM(model, draft=draft)._engine.speculator is None
        assert caught[0].filename == __file__


def test_the_lookup_finds_the_latest_of_the_longest_matches():
    for length in range(1, 9):
        for text in map("".join, itertools.product("ab", repeat=length)):
            matches = [
                (size, end)
                for end in range(1, length)
                for size in range(1, min(end, 3) + 1)
                if text[end - size : end] == text[-size:]
            ]
            assert latest_match(text, 3) == max(matches, default=(0, length - 1))
