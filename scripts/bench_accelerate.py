"""Times models before and after `infini.accelerate`, in alternating rounds.

The default ones are random. `--models published` downloads six real ones, and also times them with
torch.compile, with ONNX Runtime and quantised, on the CPU.
"""

import argparse
import copy
import functools
import inspect
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import bench_published
import torch
import transformers
from torch import nn

import infini
from infini.core import memory

WIDTH = 1024
DECODED = 16
Run = Callable[[Any], float]
"""Takes a model, and returns the seconds of one pass."""
Cases = Iterator[tuple[str, nn.Module, Run]]
_HYBRID = {"hidden_size": WIDTH, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_DECODERS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama-8b": (
        "llama",
        {
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
        },
    ),
    "qwen3.5": (
        "qwen3_5_text",
        {
            **_HYBRID,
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
            **_HYBRID,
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
    add, usual = parser.add_argument, ["qwen3.5", "granite4", "encoder"]
    published = list(bench_published.MODELS)
    add(
        "--models",
        nargs="+",
        choices=[*_DECODERS, "encoder", *published, "published"],
        default=usual,
    )
    add("--peers", nargs="*", choices=bench_published.PEERS, default=bench_published.PEERS)
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--device", type=torch.device, default="cpu")
    add("--quantize", metavar="FORMAT", help="for the accelerated model alone")
    add("--tokens", type=int, default=512, help="of a decoder's prompt")
    add("--rounds", type=int, default=7, metavar="N")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*nested.tensor")
    torch.manual_seed(0)
    memory.keep_freed_memory()  # So no rival takes page faults that another is spared.
    dtype, device = getattr(torch, options.dtype), options.device
    where = f"{torch.get_num_threads()} threads" if device.type == "cpu" else device
    print(f"{options.dtype}, {where}, medians of {options.rounds} rounds")
    if real := [name for name in published if {name, "published"} & {*options.models}]:
        if device.type != "cpu":
            parser.error("the published models are timed on the CPU only")
        bench_published.run(real, options)
    if random := [name for name in options.models if name not in (*published, "published")]:
        print(f"{'':44}{'stock':>11}{'accelerated':>14}{'gain':>8}")
    for name in random:
        with device:
            cases = [
                *(encoders(dtype) if name == "encoder" else decoder(name, dtype, options.tokens))
            ]
        for label, model, run in cases:
            stock, ours = race(model, run, options.rounds, options.quantize)
            print(f"{label:44}{1e3 * stock:8.2f} ms{1e3 * ours:11.2f} ms{stock / ours:6.2f} x")


@torch.inference_mode()
def race(model: nn.Module, run: Run, rounds: int, quantize: str | None) -> list[float]:
    """Both share their floats. The first round, which compiles kernels, does not count."""
    shared = {} if quantize else {id(weight): weight for weight in model.parameters()}
    rivals = model, infini.accelerate(copy.deepcopy(model, shared), quantize=quantize)
    seconds = [[run(rival) for rival in rivals] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*seconds[1:], strict=True)]


def timed(model: Any, *arguments: Any, **keywords: Any) -> float:
    wait = torch.accelerator.synchronize if torch.accelerator.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    model(*arguments, **keywords)
    wait()
    return time.perf_counter() - start


def decoder(name: str, dtype: torch.dtype, length: int) -> Cases:
    """Four layers, with no output head."""
    kind, sizes = _DECODERS[name]
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=4, vocab_size=1024, **sizes)
    model = transformers.AutoModel.from_config(config, dtype=dtype).eval()
    tokens = torch.randint(config.vocab_size, (1, length))
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )

    def decode(model: Any) -> float:
        cache = {keyword: transformers.DynamicCache(config=config)}
        model(tokens[:, :DECODED], **cache)
        return statistics.mean(timed(model, tokens[:, :1], **cache) for _ in range(DECODED))

    def replay(model: Any) -> float:
        cache = {keyword: transformers.StaticCache(config=config, max_cache_len=length)}
        mask = torch.ones(1, 1, 1, length, dtype=torch.bool, device=tokens.device)
        given = {"attention_mask": mask, "position_ids": torch.zeros_like(tokens[:, :1])}
        model(tokens[:, :1], **given, **cache)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(tokens[:, :1], **given, **cache)
        return statistics.median(timed(graph.replay) for _ in range(DECODED))

    yield f"{name}, {length} tokens", model, lambda model: timed(model, tokens)
    yield f"{name}, each token of decoding", model, decode
    if tokens.is_cuda and kind == "llama":
        yield f"{name}, each token in a CUDA graph", model, replay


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
