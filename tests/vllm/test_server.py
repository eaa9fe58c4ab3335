"""`vllm serve` of real models, through the `openai` client, against transformers in float32."""

import collections
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

from tests.vllm.engines import assert_greedy, reference, their_logprobs
from tests.vllm.servers import GRACE, serve, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK, PAGE, PAGES, CONTEXT = 48, 16, 20, 256
TEXTS = ["The capital of France is", "Once upon a time there was a", "def fib(n):"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = (
    "The keeper of the lighthouse climbed the stairs at dusk, as she had for thirty years. She "
    "trimmed the wick, polished the lens and wrote the weather in her log. A fishing boat was late "
    "that night, and the fog was rolling in from the west, so she wound the horn and put the "
    "kettle on. Towards midnight she heard an engine, faint at first, and then a voice that called "
    "across the water for a"
)


@pytest.fixture(scope="module")
def model():
    return reference(MODEL)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def prompts(tokenizer):
    return list(map(tokenizer.encode, TEXTS))


def tokens_of(response):
    return [choice.token_ids for choice in response.choices]


def chat(server, **settings):
    return server.client.chat.completions.create(
        model=MODEL, messages=QUESTION, temperature=0, **settings
    )


@pytest.mark.short
class TestOneServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        """Its steps and its cache are small, so that short requests overflow them."""
        flags = [f"--max-num-batched-tokens={CHUNK}", f"--max-model-len={CONTEXT}"]
        flags += [f"--block-size={PAGE}", f"--num-gpu-blocks-override={PAGES}", "--max-num-seqs=16"]
        with serve(MODEL, "--dtype=float32", GRACE, *flags) as server:
            yield server

    def test_greedy_tokens_are_those_of_generate(self, server, model, prompts):
        for prompt, tokens in zip(prompts, tokens_of(server.complete(TEXTS)), strict=True):
            theirs = model.generate(
                torch.tensor([prompt]), do_sample=False, max_new_tokens=16, eos_token_id=None
            )
            assert prompt + tokens == theirs[0].tolist()
        assert "Decoding steps are recorded" in server.log()

    def test_a_chat_ends_by_itself_and_streams_the_same_text(self, server, model):
        whole = chat(server, extra_body={"return_token_ids": True})
        (choice,) = whole.choices
        assert choice.finish_reason == "stop"
        assert_greedy(model, whole.prompt_token_ids, choice.token_ids)
        pieces = [chunk.choices[0].delta.content or "" for chunk in chat(server, stream=True)]
        assert len(pieces) > 2
        assert "".join(pieces) == choice.message.content

    def test_a_stop_string_cuts_the_text(self, server):
        text = server.complete(TEXTS[1]).choices[0].text
        stop = text[20:27]
        (choice,) = server.complete(TEXTS[1], stop=[stop]).choices
        assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")

    def test_logprobs(self, server, model, prompts):
        response = server.complete(prompts[0], 6, logprobs=5, return_tokens_as_token_ids=True)
        (choice,) = response.choices
        rows = their_logprobs(model, prompts[0] + choice.token_ids[:-1])[-6:]
        for ours, row in zip(choice.logprobs.top_logprobs, rows, strict=True):
            theirs = {f"token_id:{id}": row[id].item() for id in row.topk(5).indices.tolist()}
            assert ours == pytest.approx(theirs, abs=1e-3)

    def test_a_prompt_of_several_chunks_and_its_logprobs(self, server, model, tokenizer):
        prompt = tokenizer.encode(STORY)
        assert len(prompt) > CHUNK
        (choice,) = server.complete(prompt, 8, prompt_logprobs=0).choices
        assert_greedy(model, prompt, choice.token_ids)
        pairs = zip(prompt[1:], choice.prompt_logprobs[1:], strict=True)
        theirs = their_logprobs(model, prompt)[range(len(prompt) - 1), prompt[1:]]
        ours = [row[str(token)]["logprob"] for token, row in pairs]
        assert ours == pytest.approx(theirs.tolist(), abs=1e-3)

    def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(self, server):
        (alone,) = tokens_of(server.complete(TEXTS[1], temperature=1, seed=7))
        assert tokens_of(server.complete(TEXTS, temperature=1, seed=7))[1] == alone
        assert tokens_of(server.complete(TEXTS[1], temperature=1, seed=8)) != [alone]

    def test_the_choices_of_one_request_differ(self, server):
        choices = tokens_of(server.complete(TEXTS[1], 8, temperature=1, seed=0, n=3))
        assert len(set(map(tuple, choices))) == 3

    @pytest.mark.parametrize(
        "penalty", [{"repetition_penalty": 2}, {"frequency_penalty": 2}, {"presence_penalty": 2}]
    )
    def test_penalties(self, server, model, tokenizer, penalty):
        prompt = tokenizer.encode("The cat sat. The cat sat. The cat sat. The")
        (tokens,) = tokens_of(server.complete(prompt, 24, **penalty))
        with torch.no_grad():
            rows = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -24:].double()
        assert rows.argmax(-1).tolist() != tokens
        for step, row in enumerate(rows):
            seen, factor = list({*prompt, *tokens[:step]}), penalty.get("repetition_penalty", 1)
            row[seen] = torch.where(row[seen] > 0, row[seen] / factor, row[seen] * factor)
            for token, count in collections.Counter(tokens[:step]).items():
                row[token] -= count * penalty.get("frequency_penalty", 0)
                row[token] -= penalty.get("presence_penalty", 0)
        assert rows.argmax(-1).tolist() == tokens

    def test_logit_bias_and_min_tokens(self, server, model, tokenizer, prompts):
        best, second = their_logprobs(model, prompts[0])[-1].topk(2).indices.tolist()
        assert tokens_of(server.complete(prompts[0], 1, logit_bias={best: -100})) == [[second]]
        end = tokenizer.eos_token_id
        eager_to_end = {"logit_bias": {end: 100}, "ignore_eos": False}
        assert tokens_of(server.complete(prompts[0], **eager_to_end)) == [[end]]
        (tokens,) = tokens_of(server.complete(prompts[0], min_tokens=5, **eager_to_end))
        assert tokens[5:] == [end]
        assert_greedy(model, prompts[0], tokens[:5])

    @pytest.mark.parametrize(
        ("name", "value", "warper"),
        [
            ("top_k", 3, transformers.TopKLogitsWarper),
            ("top_p", 0.3, transformers.TopPLogitsWarper),
            ("min_p", 0.3, transformers.MinPLogitsWarper),
        ],
    )
    def test_draws_follow_the_filtered_distribution(
        self, server, model, tokenizer, name, value, warper
    ):
        prompt, count = tokenizer.encode("I want to"), 64
        chances = warper(value)(None, their_logprobs(model, prompt)[-1:] / 0.8)[0].softmax(-1)
        assert chances.count_nonzero() > 1
        response = server.complete(prompt, 1, temperature=0.8, seed=0, n=count, **{name: value})
        drawn = collections.Counter(token for (token,) in tokens_of(response))
        for token in {*drawn, *chances.nonzero()[:, 0].tolist()}:
            chance = chances[token].item()
            deviation = math.sqrt(count * chance * (1 - chance))
            assert abs(drawn[token] - count * chance) <= 3 * deviation

    def test_output_follows_a_json_schema(self, server):
        fields = {"city": {"enum": ["Lyon", "Paris"]}, "is_capital": {"type": "boolean"}}
        schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
        wanted = {"name": "answer", "schema": {"type": "object", **schema}}
        response = chat(
            server, max_tokens=64, response_format={"type": "json_schema", "json_schema": wanted}
        )
        answer = json.loads(response.choices[0].message.content)
        assert list(answer) == list(fields)
        assert answer["city"] in fields["city"]["enum"]
        assert isinstance(answer["is_capital"], bool)

    def test_a_cached_prefix_is_used_and_changes_nothing(self, server, model, tokenizer):
        prefix = tokenizer.encode(f"Chapter one. {STORY}")[: 3 * PAGE]
        for ending, hits in ((" and then", 0), (" but the", len(prefix))):
            prompt = prefix + tokenizer.encode(ending)
            before = server.metric("prefix_cache_hits_total")
            (choice,) = server.complete(prompt, 8, logprobs=0).choices
            assert_greedy(model, prompt, choice.token_ids, choice.logprobs.token_logprobs)
            assert server.metric("prefix_cache_hits_total") - before == hits

    def test_preemption_changes_nothing(self, server, model, tokenizer):
        story, count = tokenizer.encode(STORY), 8
        prompts = [story[start : start + PAGE - 2] for start in range(count)]
        length = (PAGES // count + 1) * PAGE - len(prompts[0])
        before = server.metric("num_preemptions_total")
        choices = server.complete(prompts, length, logprobs=0).choices
        assert server.metric("num_preemptions_total") > before
        for prompt, choice in zip(prompts, choices, strict=True):
            assert_greedy(model, prompt, choice.token_ids, choice.logprobs.token_logprobs)

    def test_a_client_that_disconnects_is_dropped_and_others_go_on(self, server, model, prompts):
        finished = server.metric("request_success_total", 'finished_reason="length"')
        with ThreadPoolExecutor() as pool:
            with server.complete(prompts[1], CONTEXT - len(prompts[1]), stream=True) as stream:
                next(stream)
                other = pool.submit(server.complete, prompts[0])
            assert_greedy(model, prompts[0], *tokens_of(other.result()))
        wait_for(lambda: server.metric("num_requests_running") == 0)
        assert server.metric("request_success_total", 'finished_reason="length"') == finished + 1

    def test_a_request_beyond_the_context_is_refused(self, server):
        with pytest.raises(openai.BadRequestError, match=str(CONTEXT)):
            server.complete([1] * (CONTEXT + 1))


def test_no_flag_and_no_variable_is_needed():
    from vllm.platforms import builtin_platform_plugins

    has_gpu = any(builtin_platform_plugins[name]() for name in ("cuda", "rocm", "xpu"))
    with serve(MODEL, INFINI_OPS_VLLM="1" if has_gpu else None) as server:
        assert "Paris" in chat(server).choices[0].message.content
        assert server.client.models.list().data[0].max_model_len == 8192
        assert 0 < float(re.search(r"The KV cache takes (\S+) GiB", server.log())[1]) <= 4
        complaints = re.findall(r".*\b(?:WARNING|ERROR)\b.*", server.log())
        assert not [line for line in complaints if "ulimit" not in line]


def test_embeddings():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, STORY]
    with serve(name, "--dtype=float32") as server:
        ours = server.client.embeddings.create(model=name, input=texts).data
    model = reference(name, transformers.AutoModel)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text, result in zip(texts, ours, strict=True):
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert result.embedding == pytest.approx((mean / mean.norm()).tolist(), abs=1e-5)
