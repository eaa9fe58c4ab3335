import io
import json
import os
import re
import shutil
import socket
import sys
import time
import types

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from infini.cli import main
from infini.dispatch.planner import Planner
from infini.loaders import template as templates
from infini.loaders.text import Text
from tests.support.models import edit_json, save_model
from tests.support.processes import WITHOUT_TORCH, run_python

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_model(folder, shard_size="100KB", max_position_embeddings=64)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


@pytest.fixture
def generate(folder, capsys):
    def run(*flags, prompt="Hello", status=0):
        capsys.readouterr()
        assert main(["generate", prompt, "--model", str(folder), *flags]) == status
        return capsys.readouterr()

    return run


def greedy_tokens(original, text, count):
    folder, model = original
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = torch.tensor([tokenizer.encode(text).ids])
    tokens = model.generate(prompt, max_new_tokens=count, do_sample=False)[0, -count:].tolist()
    return tokens, tokenizer.decode(tokens)


@pytest.mark.smoke
@pytest.mark.parametrize(("flags", "fed"), [(["--raw"], "Hello"), ([], "<s>[Hello]")])
def test_text_goes_to_standard_output_and_rates_to_standard_error(flags, fed, generate, original):
    output, errors = generate("--temperature", "0", "--max-tokens", "12", *flags)
    assert output == greedy_tokens(original, fed, 12)[1] + "\n"
    assert re.match(r"prefill: \d+ tokens at [\d.]+ tokens/s; decode: 11 tokens at [\d.]+", errors)


def test_the_end_token_stops_unless_it_is_ignored(generate, original, folder):
    tokens, _ = greedy_tokens(original, "Hello", 12)
    edit_json(folder / "generation_config.json", eos_token_id=[259, tokens[4]])
    flags = ("--raw", "--temperature", "0", "--max-tokens", "12")
    assert f"decode: {tokens.index(tokens[4])} tokens" in generate(*flags).err
    assert "decode: 11 tokens" in generate(*flags, "--ignore-eos").err


def test_a_profile_goes_to_standard_error(generate):
    plain, profiled = (generate("--temperature=0", *flags) for flags in ([], ["--profile"]))
    assert profiled.out == plain.out
    assert re.search(r"^paged_attention +0 +\d+ ", profiled.err, re.MULTILINE)
    assert "planning" not in plain.err


def test_a_seed_repeats_the_draws(generate):
    def text(*flags):
        return generate("--ignore-eos", "--max-tokens", "30", "--temperature", "2", *flags).out

    assert text("--seed", "1") == text("--seed", "1") != text("--seed", "2")
    assert text("--top-k", "1") == text("--top-p", "0") == text("--temperature", "1e-30")


def test_generation_ends_with_the_context(generate):
    errors = generate("--raw", "--ignore-eos").err
    assert "decode: 58 tokens" in errors
    assert "context of 64 tokens" in errors


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def template(source):
    return lambda folder: edit_json(folder / "tokenizer_config.json", chat_template=source)


def truncated(pattern):
    def truncate(folder):
        path = min(folder.glob(pattern))
        path.write_bytes(path.read_bytes()[:-9])

    return truncate


def shard_outside(folder):
    shard = min(folder.glob("*.safetensors"))
    shard.rename(folder.parent / shard.name)
    (folder / INDEX).write_text(
        (folder / INDEX).read_text().replace(shard.name, f"../{shard.name}")
    )


def shard_named(name):
    return lambda folder: edit_json(folder / INDEX, weight_map={"lm_head.weight": name})


def link_outside(folder):
    shard = min(folder.glob("*.safetensors"))
    shard.symlink_to(shard.rename(folder.parent / shard.name))


def shard_twice(folder):
    shard = min(folder.glob("*.safetensors"))
    shutil.copy(shard, folder / "twin.safetensors")
    edit_json(folder / INDEX, weight_map={"a": shard.name, "b": "twin.safetensors"})


def tokenizer_without_its_unknown_token(folder):
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}
    edit_json(folder / "tokenizer.json", model=model)


FOR_EVER = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (config(model_type="gpt2"), "'model_type' needs one of llama, mistral, .*, got 'gpt2'"),
        (config(rope_scaling={"type": "dynamic"}), "needs one of default, .*, got 'dynamic'"),
        (config(quantization_config={"bits": 4}), "'quant_method' needs one of gptq, awq, "),
        (config(hidden_size="48"), "'hidden_size' needs a whole number .*, got '48'"),
        (config(num_key_value_heads=3), "'num_key_value_heads' needs to divide the 4 heads"),
        (config(vocab_size=2**30), r"embed_tokens.weight of shape \(1073741824, 48\), but"),
        (config(num_hidden_layers=3), "calls for model.layers.2.* which the weights lack"),
        (config(num_hidden_layers=1), "has no place for the weights' model.layers.1"),
        (config(is_causal=False), "'is_causal' needs true, got False"),
        (config(sliding_window=6), "holds 6 tokens, the 'sliding_window' of its config.json"),
        (config(sliding_window="6"), "'sliding_window' needs a whole number .*, got '6'"),
        (config(max_position_embeddings=4), "the prompt has 8 tokens"),
        (truncated("config.json"), "config.json: cannot be read"),
        (truncated("tokenizer.json"), "tokenizer.json: cannot be read"),
        (truncated("*.safetensors"), "safetensors: is damaged"),
        (lambda folder: min(folder.glob("*.safetensors")).unlink(), "there is no such file"),
        (lambda folder: (folder / INDEX).write_text(json.dumps([])), "needs to hold a JSON object"),
        (shard_outside, "needs to be a file in the model's own folder"),
        (template("{{ messages.__class__.__mro__ }}"), "the chat template failed .*unsafe"),
        (template("{{ raise_exception('no\nway') }}"), r"the chat template failed \(no way\)"),
        (template("{{ raise_exception('\\x1b[2J') }}"), r"failed \(\?\[2J\)"),
        (template("{% include 'config.json' %}"), "the chat template failed .*no loader"),
        (template("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "failed .*recursion"),
        (template(FOR_EVER), "it ran for more than 1 s"),
        (template("{{ 'a' * 10 ** 9 }}"), "it needs more than 512 MiB"),
        (template("{{ 'a' * 10 ** 7 }}"), "it wrote more than 1048576 characters"),
        (template([{"name": "tools"}, 7]), "a list with one named 'default'"),
        (tokenizer_without_its_unknown_token, "tokenizer.json: cannot encode the prompt"),
        (lambda folder: os.truncate(folder / "config.json", 1 << 30), "limit of 128 MiB"),
        (shard_named("/model.safetensors"), "needs to be a file in the model's own folder"),
        (shard_named("x" * 5000), "xxx"),
        (link_outside, "is a link that leaves the model's folder"),
        (shard_twice, "twin.safetensors: has .*, as model-00001"),
        (config(tie_word_embeddings=True), "ties lm_head.weight to the embedding, but the two"),
        (config(attention_bias=True), "calls for .*q_proj.bias, which the weights lack"),
        (config(num_key_value_heads=4), r"k_proj.weight of shape \(48, 48\), but"),
        (config(rope_parameters={"rope_theta": 1e-320}), "'rope_theta' needs a number from"),
        (shutil.rmtree, "is neither a folder nor a model id"),
    ],
)
def test_a_bad_model_gets_one_line(damage, message, generate, folder, monkeypatch):
    monkeypatch.setattr(templates, "CPU_SECONDS", 1)
    damage(folder)
    output, errors = generate(status=1)
    assert not output
    assert re.fullmatch(f"infini: .*{message}.*\n", errors)


@pytest.mark.parametrize("subfolder", ["", "chat", "models/chat"])
def test_a_snapshot_in_the_cache_of_the_hub_may_link_to_its_blobs(subfolder, generate, folder):
    blobs = shutil.copytree(folder, folder.parent / "blobs")
    (snapshot := folder.parent / "snapshots/main" / subfolder).mkdir(parents=True)
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(os.path.relpath(path, snapshot))
    flags = ("--seed=1", "--max-tokens=9")
    assert generate(*flags, "--model", str(snapshot)).out == generate(*flags).out


def test_generation_ends_with_the_window_of_a_llama(generate, folder):
    edit_json(folder / "config.json", sliding_window=16)
    errors = generate("--raw", "--ignore-eos").err
    assert "decode: 10 tokens" in errors
    assert "context of 16 tokens, the 'sliding_window' of its config.json" in errors


def test_linear_rope_scaling_lengthens_the_context(generate, folder):
    rope = {"rope_type": "linear", "factor": 4.0}
    edit_json(folder / "config.json", rope_parameters=rope, max_position_embeddings=16)
    errors = generate("--raw", "--ignore-eos", prompt="a" * 36).err
    assert "decode: 27 tokens" in errors
    assert "context of 64 tokens" in errors


@pytest.mark.parametrize(
    ("grown", "flags", "part"),
    [
        ("mlp", ["--dtype=float16"], "activations"),
        ("v_proj", ["--dtype=float16"], "activations"),
        ("v_proj", ["--quantize=q8_0"], "queries, keys or values"),
    ],
)
def test_a_model_that_overflows_float16_is_told_which_dtype_to_use(
    grown, flags, part, generate, tmp_path
):
    save_model(folder := tmp_path / "loud", dtype=torch.float16, hidden_size=64)
    weights = load_file(path := folder / "model.safetensors")
    for name in weights:
        if f".{grown}." in name:
            weights[name] *= 50_000 if grown == "v_proj" else 100
    save_file(weights, path)
    edit_json(folder / "config.json", dtype="float32")
    usual = ("--model", str(folder), "--max-tokens=3")
    assert "; float32, " in generate(*usual).err
    errors = generate(*usual, *flags, status=1).err
    assert re.fullmatch(f"infini: .*{part} overflow float16.*--dtype float32.*\n", errors)
    generate(*usual, *flags, "--dtype=float32")


def test_a_tied_head_may_be_stored_as_well(generate, folder):
    weights = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors")
    untied = generate("--seed=1", "--max-tokens=9").out
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert generate("--seed=1", "--max-tokens=9").out == untied


def test_a_template_has_the_extensions_of_transformers():
    source = "{% generation %}{{ messages | tojson(indent=1) }}{% endgeneration %}!"
    messages = [{"role": "user", "content": "<caf\xe9>"}]
    (expected,), _ = render_jinja_template([messages], chat_template=source)
    assert templates.render(source, {}, [json.dumps(messages)]) == [expected]


def test_a_model_cannot_control_the_terminal(generate, monkeypatch):
    detokenizer = types.SimpleNamespace(push=lambda token: "", finish=lambda: "\x1b[2J\t")
    monkeypatch.setattr(Text, "detokenizer", lambda _, prompt: detokenizer)
    assert generate("--ignore-eos").out == "\x1b[2J\t\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate("--ignore-eos").out == "?[2J\t\n"


def test_an_empty_prompt_is_refused(generate):
    assert generate("--raw", prompt="", status=1).err == "infini: the prompt is empty\n"


@pytest.mark.parametrize("flag", ["--top-p=2", "--temperature=nan", "--max-tokens=0", "--seed=x"])
def test_a_bad_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "Hello", flag])
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err


def command(*arguments):
    return f"from infini.cli import main; raise SystemExit(main({list(arguments)}))"


def test_no_network_gets_one_line(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        variables = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": tmp_path, "NO_PROXY": "*"}
        _, errors = run_python(command("generate", "Hello"), status=1, **variables)
    assert re.fullmatch("infini: .*config.json: cannot be downloaded: .*\n", errors)


def test_a_model_in_the_cache_of_the_hub_needs_no_network(folder, tmp_path):
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    code = command("generate", "Hello", "--model", "owner/name", "--max-tokens=2")
    assert "prefill: 8 tokens" in run_python(code, HF_HUB_CACHE=tmp_path, HF_HUB_OFFLINE=1)[1]


def test_it_needs_no_torch(folder):
    code = command("generate", "Hello", "--model", str(folder), "--max-tokens=3", "--threads=1")
    assert "float32, 1 thread" in run_python(WITHOUT_TORCH + code)[1]


def test_a_missing_extra_gets_the_install_command():
    code = "import sys; sys.modules['tokenizers'] = None\n" + command("generate", "Hello")
    assert 'pip install ".[models]"' in run_python(code, status=1)[1]


def test_a_fresh_process_reads_bfloat16_weights_for_float32(tmp_path):
    save_model(tmp_path, dtype=torch.bfloat16)
    flags = ["generate", "hi", "--model", str(tmp_path), "--dtype", "float32", "--max-tokens", "2"]
    _, errors = run_python(f"{WITHOUT_TORCH}from infini.cli import main; main({flags})")
    assert "float32" in errors


@pytest.mark.parametrize("typed", [b"a\nb\xff", b"a\nb\xff\n", b"\xef\xbb\xbfa\r\nb\xff\r\n"])
def test_a_dash_reads_the_prompt_from_standard_input(typed, generate, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
    flags = ("--seed=1", "--max-tokens=9")
    output, errors = generate(*flags, prompt="-")
    assert output == generate(*flags, prompt="a\nb\N{REPLACEMENT CHARACTER}").out
    assert "prefill: 9 tokens" in errors


def test_the_rates_leave_out_planning_and_compiling(generate, monkeypatch, tmp_path):
    save_model(tmp_path / "new", vocab_size=263)  # No other test has planned its head.
    now, plan = [0], Planner.plan

    def slow_plan(*arguments, **keywords):
        now[0] += 1000
        return plan(*arguments, **keywords)

    def clock():
        now[0] += 0.001
        return now[0]

    monkeypatch.setattr(Planner, "plan", slow_plan)
    monkeypatch.setattr(time, "perf_counter", clock)
    errors = generate("--model", str(tmp_path / "new"), "--max-tokens=3", "--ignore-eos").err
    rates = re.findall(r"at ([\d.]+) tokens/s", errors)
    assert now[0] > 1000
    assert [float(rate) > 10 for rate in rates] == [True, True]


def test_a_draft_changes_no_text_and_is_counted(generate, folder):
    flags = "--seed=1", "--max-tokens=40", "--ignore-eos"
    plain = generate(*flags)
    assert "drafts" not in plain.err
    for draft in ("lookup", str(folder)):
        output, errors = generate(*flags, "--draft", draft)
        assert output == plain.out
        assert re.search(r"decode: 39 tokens .*; drafts: \d+ of \d+ kept; ", errors)
    assert "missing.gguf" in generate("--draft", str(folder / "missing.gguf"), status=1).err
