"""The part of `bench_accelerate.py` that times published models, beside other ways to run them."""

import argparse
import copy
import importlib.util
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import infini

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM"),
    "flan-t5": ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
    "granite-moe": ("ibm-granite/granite-3.1-1b-a400m-instruct", "AutoModelForCausalLM"),
}
PEERS = ("compile", "onnxruntime")
GENERATED = 32
SENTENCES = [
    "The train to the coast leaves at nine.",
    "How do I reset my password?",
    "Rain.",
    "The committee put off its vote until the auditors had finished with last year's accounts.",
    "Mitochondria make most of the ATP that a cell uses, by oxidative phosphorylation.",
    "def mean(values): return sum(values) / len(values)",
    "She tuned the violin, played one scale, and put it back in its case without a word.",
    "Cheap flights from Lisbon to Oslo in March",
]
Pass = Callable[[], Tensor]


class Case(NamedTuple):
    label: str
    inputs: dict[str, Tensor]
    generates: bool = False


class Forward(nn.Module):
    """One pass, from tensors by position to one tensor, which is what an exporter needs."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.options = {"use_cache": False} if model.can_generate() else {}

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


def run(names: list[str], options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    peers = [peer for peer in options.peers if peer == "compile" or _can_export(options.dtype)]
    columns = ["stock", *peers, "accelerated", "skip_padding", options.quantize or "q8_0"]
    print(f"{'ms':36}{''.join(f'{name:>13}' for name in columns)}  over stock, and the best peer")
    gains = []
    for name in names:
        repository, loader = MODELS[name]
        dtype = getattr(torch, options.dtype)
        model = getattr(transformers, loader).from_pretrained(repository, dtype=dtype).eval()
        models = {"stock": model, "accelerated": _accelerated(model)}
        models[columns[-1]] = _accelerated(model, quantize=columns[-1])
        if name in ("minilm", "flan-t5"):
            models["skip_padding"] = _accelerated(model, skip_padding=True)
        for case in _cases(name, model):
            passes = {key: _pass(each, case) for key, each in models.items()}
            if "padded" not in case.label:
                passes.pop("skip_padding", None)
            if not case.generates:
                passes |= _peer_passes(peers, model, case, passes["stock"])
            times = _race(passes, options.rounds)
            cells = (f"{1e3 * times[key]:13.1f}" if key in times else " " * 13 for key in columns)
            best = min(times[key] for key in ("stock", *peers) if key in times)
            gains.append(times["stock"] / times["accelerated"])
            ratios = f"{gains[-1]:5.2f} x {best / times['accelerated']:5.2f} x"
            print(f"{f'{name}, {case.label}':36}{''.join(cells)}  {ratios}", flush=True)
        if name == "minilm":
            cosine = _least_cosine(repository, model, models[columns[-1]])
            print(f"minilm, least cosine of {columns[-1]}'s embeddings to stock's: {cosine:.5f}")
    print(f"geometric mean of accelerated over stock: {statistics.geometric_mean(gains):.2f} x")


def _can_export(dtype: str) -> bool:
    if dtype != "float32":
        print(f"ONNX Runtime is left out, as its CPU provider has no products in {dtype}")
        return False
    absent = [name for name in ("onnxruntime", "onnxscript") if not importlib.util.find_spec(name)]
    if absent:
        print(f"ONNX Runtime is left out, as it needs: pip install {' '.join(absent)}")
    return not absent


def _accelerated(model: nn.Module, **options: Any) -> nn.Module:
    """The copy shares the floats."""
    shared = {id(weight): weight for weight in model.parameters()}
    return infini.accelerate(copy.deepcopy(model, shared), **options)


def _cases(name: str, model: Any) -> Iterator[Case]:
    def ids(*shape: int) -> Tensor:
        return torch.randint(1000, 20000, shape)

    def padded(batch: int, length: int) -> dict[str, Tensor]:
        """The lengths run evenly from a quarter of the longest."""
        mask = torch.arange(length) < torch.linspace(length / 4, length, batch)[:, None]
        return {"input_ids": ids(batch, length) * mask, "attention_mask": mask.long()}

    if name == "minilm":
        yield Case("1 x 32", {"input_ids": ids(1, 32)})
        yield Case("16 x 128", {"input_ids": ids(16, 128)})
        yield Case("16 x 128, padded", padded(16, 128))
        return
    if name == "vit":
        yield Case("1 image", {"pixel_values": torch.randn(1, 3, 224, 224, dtype=model.dtype)})
        return
    if name == "whisper":
        prompt = {"input_features": torch.randn(1, 80, 3000, dtype=model.dtype)}
        yield Case("30 s and 32 tokens", prompt | {"decoder_input_ids": ids(1, 32)})
    elif name == "flan-t5":
        prompt = {"input_ids": ids(1, 32)}
        yield Case("8 x 128, padded, and 32", padded(8, 128) | {"decoder_input_ids": ids(8, 32)})
    else:
        prompt = {"input_ids": ids(1, 32)}
        yield Case("256 tokens", {"input_ids": ids(1, 256)})
    yield Case(f"generating {GENERATED}", prompt, generates=True)


def _pass(model: Any, case: Case) -> Pass:
    if case.generates:
        lengths = {"min_new_tokens": GENERATED, "max_new_tokens": GENERATED}
        # Whisper's own `generate` repeats a pass until it likes the result.
        generate = transformers.GenerationMixin.generate
        return lambda: generate(model, **case.inputs, **lengths, do_sample=False)
    forward = Forward(model, list(case.inputs))
    return lambda: forward(*case.inputs.values())


def _peer_passes(peers: list[str], model: Any, case: Case, stock: Pass) -> dict[str, Pass]:
    """Each peer gets the case's shapes as constants, and has to give the stock model's result."""
    passes = {}
    forward, inputs = Forward(model, list(case.inputs)).eval(), tuple(case.inputs.values())
    for peer in peers:
        try:
            with torch.no_grad():
                made = (_compiled if peer == "compile" else _exported)(forward, inputs)
                actual, expected = made().float(), stock().float()
            if (error := (actual - expected).norm() / expected.norm()) > 0.1:
                raise ValueError(f"its relative error is {error:.2f}")
            passes[peer] = made
        except Exception as error:  # Neither takes every model.
            print(f"{peer} failed: {type(error).__name__}: {str(error).strip()[:70]!r}")
    return passes


def _compiled(forward: nn.Module, inputs: tuple[Tensor, ...]) -> Pass:
    torch.compiler.reset()
    compiled = torch.compile(forward, dynamic=False)
    return lambda: compiled(*inputs)


def _exported(forward: nn.Module, inputs: tuple[Tensor, ...]) -> Pass:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(forward, inputs, path := f"{folder}/model.onnx", verbose=False)
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


@torch.no_grad()
def _race(passes: dict[str, Pass], rounds: int) -> dict[str, float]:
    """In each round a rival first runs untimed, until the last one's threads stop spinning."""
    seconds: dict[str, list[float]] = {name: [] for name in passes}
    for _ in range(rounds):
        for name, once in passes.items():
            settled = time.perf_counter() + 0.1
            while (start := time.perf_counter()) < settled:
                once()
            once()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(column) for name, column in seconds.items()}


@torch.no_grad()
def _least_cosine(repository: str, *models: nn.Module) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    sums = [
        (model(**batch)[0].float() * batch.attention_mask[..., None]).sum(1) for model in models
    ]
    return float(torch.cosine_similarity(*sums).min())
