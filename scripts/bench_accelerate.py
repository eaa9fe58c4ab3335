"""Times random models before and after `infini.accelerate`, in alternating rounds."""

import argparse
import copy
import functools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import nn

import infini

WIDTH = 1024
DECODED = 16
Run = Callable[[Any], float]
"""Takes a model, and returns the seconds of one pass."""
Cases = Iterator[tuple[str, nn.Module, Run]]
_COMMON = {"hidden_size": WIDTH, "num_hidden_layers": 4, "vocab_size": 1024}
_LAYERS = ["linear_attention"] * 3 + ["full_attention"]
_HYBRIDS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5": (
        "qwen3_5_text",
        {
            "intermediate_size": 3584,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
    ),
    "granite4": (
        "granitemoehybrid",
        {
            "shared_intermediate_size": 3584,
            "num_local_experts": 0,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "mamba_n_heads": 32,
            "mamba_d_head": 64,
            "mamba_d_state": 128,
        },
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*_HYBRIDS, "encoder"]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--tokens", type=int, default=512, help="of a hybrid's prompt")
    parser.add_argument("--rounds", type=int, default=7, metavar="N")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*nested.tensor")
    torch.manual_seed(0)
    dtype = getattr(torch, options.dtype)
    print(f"{options.dtype}, {torch.get_num_threads()} threads, medians of {options.rounds} rounds")
    print(f"{'':44}{'stock':>11}{'accelerated':>14}{'gain':>8}")
    for name in options.models:
        cases = encoders(dtype) if name == "encoder" else hybrid(name, dtype, options.tokens)
        for label, model, run in cases:
            stock, ours = race(model, run, options.rounds)
            print(f"{label:44}{1e3 * stock:8.1f} ms{1e3 * ours:11.1f} ms{stock / ours:6.2f} x")


@torch.inference_mode()
def race(model: nn.Module, run: Run, rounds: int) -> list[float]:
    """Both share their weights. The first round, which compiles kernels, does not count."""
    shared = {id(weight): weight for weight in model.parameters()}
    rivals = model, infini.accelerate(copy.deepcopy(model, shared))
    seconds = [[run(rival) for rival in rivals] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*seconds[1:], strict=True)]


def timed(model: Any, *arguments: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    model(*arguments, **keywords)
    return time.perf_counter() - start


def hybrid(name: str, dtype: torch.dtype, length: int) -> Cases:
    """Three recurrent layers and one of attention, with no output head."""
    kind, sizes = _HYBRIDS[name]
    config = transformers.AutoConfig.for_model(kind, layer_types=_LAYERS, **_COMMON, **sizes)
    model = transformers.AutoModel.from_config(config, dtype=dtype).eval()
    tokens = torch.randint(config.vocab_size, (1, length))

    def decode(model: Any) -> float:
        cache = transformers.DynamicCache(config=config)
        model(tokens[:, :DECODED], cache=cache)
        return statistics.mean(timed(model, tokens[:, :1], cache=cache) for _ in range(DECODED))

    yield f"{name}, {length} tokens", model, lambda model: timed(model, tokens)
    yield f"{name}, each token of decoding", model, decode


def encoders(dtype: torch.dtype) -> Cases:
    """Four layers of torch's default sizes, for which torch takes its fused path."""
    for batch, length, kind in (
        (1, 16, "no mask"),
        (8, 128, "no mask"),
        (8, 128, "padded"),
        (8, 128, "padded, norm first"),
        (2, 512, "causal"),
    ):
        layer = nn.TransformerEncoderLayer(512, 8, batch_first=True, norm_first="first" in kind)
        model = nn.TransformerEncoder(layer, 4).to(dtype).eval()
        masks = {}
        if "padded" in kind:
            lengths = torch.linspace(length / 4, length, batch)
            masks["src_key_padding_mask"] = torch.arange(length) >= lengths[:, None]
        if kind == "causal":
            masks["mask"] = nn.Transformer.generate_square_subsequent_mask(length)
        run = functools.partial(timed, src=torch.randn(batch, length, 512, dtype=dtype), **masks)
        yield f"encoder, {batch} x {length}, {kind}", model, run


if __name__ == "__main__":
    main()
