"""`infini bench --model`. No test here judges a speed."""

import re

import numpy as np
import pytest
import torch

from infini.bench import divergence, drafts, engines, model_work, python_share
from infini.bench.model_work import Work
from infini.cli import main
from infini.core import dtypes
from infini.loaders.config import read_config
from infini.loaders.sources import open_model
from infini.loaders.weights import read_weights
from tests.support.gguf_models import saved
from tests.support.models import GRANITE_4, save_model

WIDTHS = {"hidden_size": 128, "intermediate_size": 96}
pytestmark = pytest.mark.filterwarnings("error:the logits")


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr(divergence, "TOKENS", 16)
    monkeypatch.setattr(python_share, "TOKENS", 4)
    for name, work in model_work.WORKS.items():
        monkeypatch.setitem(model_work.WORKS, name, work._replace(steps=min(work.steps, 3)))


def loaded(source):
    model = open_model(str(source))
    config = read_config(model)
    return config, read_weights(model, config, dtypes.float32, pack=True)


def test_a_model_is_timed_beside_transformers(bench, tmp_path):
    save_model(tmp_path, hidden_size=128)
    rows = {(row["engine"], row["dtype"]): row for row in bench("--model", str(tmp_path))["model"]}
    assert rows["hardware limit", "bfloat16"]["logit_error"] is None
    assert rows["transformers", "float32"]["logit_error"] == 0
    for engine in ("infini", "accelerated"):
        exact, rounded = (rows[engine, dtype]["logit_error"] for dtype in ("float32", "bfloat16"))
        assert 0 < exact < 1e-3 < rounded
    ours, limit = rows["infini", "float32"], rows["hardware limit", "float32"]
    works = "prefill", "decode", "batched_decode"
    assert ours["of_limit"] == {work: ours[work] / limit[work] for work in works}
    assert ours["deep_decode"] is rows["transformers", "float32"]["batched_decode"] is None
    assert 0 < ours["python_share"] < 1


@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
def test_a_gguf_file_gets_the_chosen_measures_and_the_divergence(architecture, bench, tmp_path):
    sizes = WIDTHS | {"max_position_embeddings": 8192}
    _, path = saved(tmp_path, architecture, format_of=lambda name: "q4_0", **sizes)
    chosen = "--measure=deep_decode", "--measure=accuracy"
    ours, *_, limit = bench("--model", str(path), *chosen)["model"]
    assert (ours["engine"], ours["dtype"], limit["kl_divergence"]) == ("infini", "q4_0", None)
    assert 1e-8 < ours["kl_divergence"] < 0.003
    assert ours["deep_decode"] > 0
    assert ours["prefill"] is ours["python_share"] is None


def test_a_work_beyond_the_context_is_refused(bench, tmp_path, capsys):
    save_model(tmp_path)
    assert main(["bench", "--rounds=1", "--model", str(tmp_path), "--measure=deep_decode"]) == 1
    assert "needs a context of 4099 tokens, and the model has 1024" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["infini", "llama.cpp"])
def test_each_sequence_continues_its_own_prompt_after_a_rewind(name, tmp_path):
    model, work = save_model(tmp_path, hidden_size=128, spread=0.1), Work("", 3, 200, 2)
    config, weights = loaded(tmp_path)
    tokens = np.random.default_rng(0).integers(260, size=(3, work.length))
    if name == "infini":
        engine, tolerance = engines.Ours(config, weights, "auto", work), 1e-4
    else:
        pytest.importorskip("llama_cpp")
        from infini.bench.llama_cpp import LlamaModel

        plain = read_weights(open_model(str(tmp_path)), config, dtypes.float32)
        engine, tolerance = LlamaModel(config, plain).quickest(work, tokens, False), 2e-2
    engines.fill(engine, tokens[:, :200])
    engines.rate(engine, work, tokens[::-1])
    engine.rewind(200)
    expected = model(torch.from_numpy(tokens)).logits[:, -1].detach()
    np.testing.assert_allclose(engine.feed(tokens[:, 200:].tolist()), expected, atol=tolerance)


def test_only_chosen_experts_and_visible_keys_count(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 272, "sliding_window": 10}
    save_model(tmp_path, "mixtral", num_local_experts=16, num_experts_per_tok=4, **sizes)
    config, weights = loaded(tmp_path)
    dense, expert, head = (128 + 64 + 16) * 64, 3 * 32 * 64, 272 * 64
    for sequences, depth, keys, distinct in ((1, 0, 1, 4), (2, 50, 10, 7)):
        work = Work("", sequences, depth, 1)
        of_layer = 2 * (dense + 4 * expert) + 4 * keys * 64
        assert model_work.flops(work, config, weights) == sequences * (2 * of_layer + 2 * head)
        floats = 2 * (dense + distinct * expert + sequences * keys * 2 * 32) + head
        assert model_work.read_bytes(work, config, weights, "auto") == 4 * floats


def test_a_recurrent_layer_counts_its_state_and_no_keys(tmp_path):
    sizes = {"hidden_size": 64, "vocab_size": 272, "mamba_n_heads": 16, "mamba_d_state": 16}
    save_model(tmp_path, GRANITE_4, num_local_experts=0, **sizes)
    config, weights = loaded(tmp_path)
    channels, state, keys, work = 128 + 2 * 2 * 16, 128 * 16, 51, Work("", 2, 50, 1)
    mamba, attention, mlp = (128 + channels + 16 + 128) * 64, (128 + 64) * 64, 3 * 64 * 64
    matrices = 2 * mamba + attention + 3 * mlp + 272 * 64
    of_token = 2 * matrices + 4 * keys * 64 + 2 * (5 * state + 2 * 4 * channels)
    assert model_work.flops(work, config, weights) == 2 * of_token
    of_sequence = keys * 2 * 32 + 2 * 2 * (state + 3 * channels)
    assert model_work.read_bytes(work, config, weights, "auto") == 4 * (matrices + 2 * of_sequence)


def test_the_divergence_is_from_the_exact_distribution():
    exact, other = np.log([0.5, 0.5]), np.log([0.25, 0.75]) + 7
    assert divergence.kl_divergence(exact, other) == pytest.approx(np.log(4 / 3) / 2)


def test_drafts_are_timed_beside_plain_decoding(bench, tmp_path, monkeypatch, capsys):
    save_model(tmp_path)
    monkeypatch.setattr(drafts, "TOKENS", 5)
    rows = bench("--model", str(tmp_path), "--draft", "lookup", "--draft", str(tmp_path))["drafts"]
    names = [(work, draft) for work in drafts.WORKS for draft in (None, "lookup", str(tmp_path))]
    assert [(row["work"], row["draft"]) for row in rows] == names
    plain, lookup, _ = rows[:3]
    assert (plain["speedup"], plain["kept"]) == (1, None)
    assert lookup["speedup"] == pytest.approx(
        lookup["tokens_per_second"] / plain["tokens_per_second"]
    )
    for flags in (["--draft=lookup"], ["--model=a", "--quantize=q8_0"]):
        assert main(["bench", *flags]) == 1
        assert re.search("--(draft needs --model|quantize needs --draft)", capsys.readouterr().err)
