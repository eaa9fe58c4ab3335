"""Times `vllm serve` with its own `vllm bench serve`, beside `infini.LLM` and llama.cpp.

Run it in an environment that has vLLM. llama.cpp joins in if `llama_cpp` and `gguf` import.
"""

import argparse
import contextlib
import io
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np

import infini
from infini.bench import engines, other_threads
from infini.bench.model_work import Work
from infini.core.dtypes import bfloat16
from infini.core.errors import is_installed
from infini.formats.mixtures import MIXTURES
from infini.loaders.config import read_config
from infini.loaders.sources import open_model
from infini.loaders.weights import read_weights

TOKENS = 128
"""Those of each prompt, and of each answer."""
HOST = "127.0.0.1"
OURS = "infini.LLM"
Rate = Callable[[int, int], float]
"""Takes a number of concurrent requests and a seed, and returns generated tokens a second."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id or a folder, with float weights")
    parser.add_argument("--quantize", choices=MIXTURES, help="default: bfloat16")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16], metavar="N")
    parser.add_argument("--rounds", type=int, default=3, metavar="N")
    options, for_server = parser.parse_known_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP=HOST)

    with server(options.model, options.quantize, for_server) as port:
        rivals = {OURS: ours(options.model, options.quantize), "vllm serve": served(options, port)}
        if is_installed("llama_cpp") and is_installed("gguf"):
            rivals["llama.cpp"] = llama_cpp(options.model, options.quantize)
        for requests in options.requests:
            print(f"\n{requests} at once, {TOKENS} tokens in and {TOKENS} out, in tokens/s")
            compare(rivals, requests, options.rounds)


def compare(rivals: dict[str, Rate], requests: int, rounds: int) -> None:
    """Each round has new prompts, which no cache of prefixes has seen. The first only warms up."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for number in range(rounds + 1):
        for name, rate in rivals.items():
            other_threads.wait_until_idle()
            samples[name].append(rate(requests, 1000 * requests + number))
    for name, (_, *rates) in samples.items():
        share = statistics.median(np.divide(rates, samples[OURS][1:]))
        each = ", ".join(f"{rate:.1f}" for rate in rates)
        print(f"  {name:<12}{statistics.median(rates):8.1f}{share:7.0%}   ({each})", flush=True)


@contextlib.contextmanager
def server(model: str, quantize: str | None, flags: list[str]) -> Iterator[int]:
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += ["--host", HOST, "--port", str(port), "--dtype", "bfloat16"]
    command += ["--quantization", quantize] if quantize else []
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while not is_listening(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(1)
            yield port
        finally:
            process.terminate()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def served(options: argparse.Namespace, port: int) -> Rate:
    """Calls what `vllm bench serve` calls, without importing vLLM anew for each round."""
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve.add_cli_args(parser := FlexibleArgumentParser())

    def rate(requests: int, seed: int) -> float:
        flags = f"--dataset-name random --random-input-len {TOKENS} --random-output-len {TOKENS} "
        flags += f"--num-prompts {requests} --seed {seed} --temperature 1 --ignore-eos "
        flags += f"--host {HOST} --port {port} --disable-tqdm --model"
        with contextlib.redirect_stdout(io.StringIO()) as report:
            result = serve.main(parser.parse_args([*flags.split(), options.model]))
        if result["total_output_tokens"] != requests * TOKENS:
            sys.exit(report.getvalue())
        return float(result["output_throughput"])

    return rate


def prompts(model: str, requests: int, seed: int) -> np.ndarray:
    vocabulary = read_config(open_model(model)).vocabulary
    return np.random.default_rng(seed).integers(vocabulary, size=(requests, 2 * TOKENS))


def ours(model: str, quantize: str | None) -> Rate:
    llm = infini.LLM(model, "auto" if quantize else "bfloat16", quantize)

    def rate(requests: int, seed: int) -> float:
        ids, started = prompts(model, requests, seed)[:, :TOKENS].tolist(), time.perf_counter()
        llm.generate(ids, max_tokens=TOKENS, temperature=1, top_k=0, top_p=1, ignore_eos=True)
        return requests * TOKENS / (time.perf_counter() - started)

    return rate


def llama_cpp(model: str, quantize: str | None) -> Rate:
    """As in `llama-batched-bench`, there is no server and no sampling."""
    from infini.bench.llama_cpp import Context, LlamaModel

    config = read_config(files := open_model(model))
    weights = read_weights(files, config, bfloat16, keep_narrower=False)
    llama = LlamaModel(config, weights, quantize)
    contexts: dict[int, Context] = {}

    def rate(requests: int, seed: int) -> float:
        ids = prompts(model, requests, seed)
        if requests not in contexts:
            work = Work("", requests, TOKENS, TOKENS)
            contexts[requests] = llama.quickest(work, ids, may_quantize_cache=False)
        started = time.perf_counter()
        engines.fill(contexts[requests], ids[:, :TOKENS])
        for column in ids[:, TOKENS:-1].T:
            contexts[requests].feed(column[:, None].tolist())
        return requests * TOKENS / (time.perf_counter() - started)

    return rate


if __name__ == "__main__":
    main()
