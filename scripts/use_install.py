"""Uses an installation that has no torch: an operator, `infini info` and `infini generate`."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
COMMAND = Path(sysconfig.get_path("scripts"), "infini")
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
OPERATOR = """
import ml_dtypes, numpy as np, infini
x = np.random.default_rng(0).normal(size=(512, 1024))
for dtype, tolerance in ((np.float32, 1e-5), (ml_dtypes.bfloat16, 1e-2)):
    gate, up = np.hsplit(x.astype(dtype).astype(float), 2)
    y = infini.ops.silu_and_mul(x.astype(dtype)).astype(float)
    np.testing.assert_allclose(y, gate / (1 + np.exp(-gate)) * up, rtol=tolerance)
print(infini.get_num_threads(), "threads")
"""


def expect(texts: list[str], *command: object, status: int = 0, **variables: str) -> None:
    done = subprocess.run(
        list(map(str, command)), env={**os.environ, **variables}, capture_output=True, text=True
    )
    output = done.stdout + done.stderr
    if done.returncode != status or not all(text in output for text in texts):
        sys.exit(f"{command} should end with {status} and print {texts}, but printed:\n{output}")


def check_files() -> None:
    package = Path(importlib.util.find_spec("infini").origin).parent
    if package.is_relative_to(ROOT / "src") or importlib.util.find_spec("torch"):
        sys.exit("this needs an installation outside the checkout, without torch")
    for path in (ROOT / "src/infini").rglob("*.*"):
        name = path.relative_to(ROOT / "src/infini")
        is_shipped = path.suffix not in (".pyc", ".so") and name.parts[:-2] != ("runtime",)
        if is_shipped and not (package / name).exists():
            sys.exit(f"the installation lacks {name}")


def check_numpy() -> None:
    operator = (sys.executable, "-c", OPERATOR)
    expect(["2 threads"], *operator, INFINI_OPS_THREADS="2")
    expect(["float32 lanes", "rms_norm"], COMMAND, "info")
    expect(['pip install ".[models]"'], COMMAND, "generate", "one", status=1)


def save_counting_model(folder: Path) -> None:
    """Its layer adds nothing to the embedding, and its head maps each word to the next."""
    import ml_dtypes
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    size, layer = len(WORDS), "model.layers.0"
    weights = {
        "model.embed_tokens": np.eye(size),
        "lm_head": np.roll(np.eye(size), 1, axis=0),
        "model.norm": np.ones(size),
        f"{layer}.input_layernorm": np.ones(size),
        f"{layer}.post_attention_layernorm": np.ones(size),
    }
    for block, names in {"self_attn": "qkvo", "mlp": ("gate", "up", "down")}.items():
        weights |= {f"{layer}.{block}.{name}_proj": np.zeros((size, size)) for name in names}
    tensors = {f"{name}.weight": w.astype(ml_dtypes.bfloat16) for name, w in weights.items()}
    save_file(tensors, folder / "model.safetensors")

    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings")
    (folder / "config.json").write_text(json.dumps(config | dict.fromkeys(sizes, size)))
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, "one"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} two")


def check_models(folder: Path) -> None:
    save_counting_model(folder)
    flags = ("--model", folder, "--temperature=0", "--max-tokens=3")
    expect(["three four five\n", "bfloat16"], COMMAND, "generate", "one", *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", action="store_true", help="the `models` extra is installed")
    has_models = parser.parse_args().models
    check_files()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["INFINI_OPS_CACHE_DIR"] = f"{folder}/cache"
        check_models(Path(folder)) if has_models else check_numpy()


if __name__ == "__main__":
    main()
