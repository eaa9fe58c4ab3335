"""Uses an installation that has no torch: an operator, the `infini` command and C++ programs."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).resolve().parent.parent
COMMAND = Path(sysconfig.get_path("scripts"), "infini")
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
OPERATOR = """
import pathlib, ml_dtypes, numpy as np, infini
x = np.random.default_rng(0).normal(size=(512, 1024))
for dtype, tolerance in ((np.float32, 1e-5), (ml_dtypes.bfloat16, 1e-2)):
    gate, up = np.hsplit(x.astype(dtype).astype(float), 2)
    y = infini.ops.silu_and_mul(x.astype(dtype)).astype(float)
    np.testing.assert_allclose(y, gate / (1 + np.exp(-gate)) * up, rtol=tolerance)
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
print(infini.get_num_threads(), "threads,", names.count("infini\\n"), "in the pool")
"""
PROVIDER = """
import numpy as np, infini
LIBM = infini.Library("libm", path="libm.so.6")
@infini.link("relu", platform="cpu", slot=20, library=LIBM, symbol="double fdim(double, double)")
def relu(fdim, input, out):
    out[...] = [fdim(value, 0) for value in input]
    print("linked")
infini.prefer(20)
print(infini.ops.relu(np.array([-1.0, 2.0])))
"""
PROGRAM = r"""
#include <infini/ops.h>
#include <cstdio>
int main() try {
  float x[] = {2, 3}, y[] = {0, 0};
  const infini::ops::Tensor input(x, {2}), out(y, {2});
  infini::ops::Mul::Call(input, input, out);
  std::printf("squares: %g %g\n", y[0], y[1]);
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
"""
BUILT_OR_UNSHIPPED = re.compile(
    r".*\.(pyc|so)|(runtime/\w+|cpp/ops|cpp/rt)/\w+\.[ch]|cpp/generated_headers\.txt"
    r"|cpp/prefix/include/base/.*"
)
TOOLS = {
    "a compiler": r"(.+-)?(cc|cc1|gcc|c\+\+|g\+\+|clang|clang\+\+|tcc)(-[\d.]+)?",
    "binutils": r"(.+-)?(as|ld|ld\.bfd|lld|nm|objdump|readelf|c\+\+filt)",
    "Python's headers": r"Python\.h|pyconfig\.h",
    "libc's headers": r"stdio\.h",
    "OpenMP": r"lib[gi]?omp.*\.so.*",
}
# Each binary's soname and rpath.
BINARIES = {
    "cpp/prefix/lib/libinfini_runtime.so": ("libinfini_runtime.so", None),
    "cpp/prefix/lib/libinfinirt.so": ("libinfinirt.so", None),
    "cpp/prefix/lib/libinfiniops.so": ("libinfiniops.so", "$ORIGIN"),
    "runtime/_launcher.*.so": (None, "$ORIGIN/../cpp/prefix/lib"),
}


def expect(texts: list[str], *command: object, status: int = 0, **variables: str) -> None:
    done = subprocess.run(
        list(map(str, command)), env={**os.environ, **variables}, capture_output=True, text=True
    )
    output = done.stdout + done.stderr
    if done.returncode != status or not all(text in output for text in texts):
        sys.exit(f"{command} should end with {status} and print {texts}, but printed:\n{output}")


def check_bareness(glibc: str) -> None:
    """Searches the whole file system."""
    if platform.libc_ver() != ("glibc", glibc):
        sys.exit(f"this system has {platform.libc_ver()}, and not glibc {glibc}")
    for folder, folders, names in os.walk("/"):
        if folder == "/":
            folders[:] = set(folders) - {"dev", "proc", "sys"}
        for kind, pattern in TOOLS.items():
            for name in filter(re.compile(pattern).fullmatch, names):
                sys.exit(f"this system has {kind}: {Path(folder, name)}")


def check_binaries(package: Path) -> None:
    """Of a portable wheel. Another build also has the paths that its Python asks for."""
    for pattern, (soname, rpath) in BINARIES.items():
        (path,) = package.glob(pattern)
        with path.open("rb") as file:
            tags = list(ELFFile(file).get_section_by_name(".dynamic").iter_tags())
        found = [
            next((getattr(tag, name) for tag in tags if hasattr(tag, name)), None)
            for name in ("soname", "rpath", "runpath")
        ]
        if found != [soname, rpath, None]:
            sys.exit(f"{path} has the soname, rpath and runpath {found}")


def check_files(package: Path) -> None:
    if package.is_relative_to(ROOT / "src") or importlib.util.find_spec("torch"):
        sys.exit("this needs an installation outside the checkout, without torch")
    for path in (ROOT / "src/infini").rglob("*.*"):
        name = path.relative_to(ROOT / "src/infini")
        if not BUILT_OR_UNSHIPPED.fullmatch(str(name)) and not (package / name).exists():
            sys.exit(f"the installation lacks {name}")
    plugins = importlib.metadata.entry_points(group="vllm.platform_plugins")
    if [entry.load().__name__ for entry in plugins] != ["platform_name"]:
        sys.exit("the installation lacks its entry point for vLLM")
    text = (ROOT / "src/infini/cpp/generated_headers.txt").read_text("utf-8")
    built = [f"include/{name}" for name in re.findall(r"^// File: (\S+)$", text, re.MULTILINE)]
    built += [f"lib/lib{name}.so" for name in ("infiniops", "infinirt", "infini_runtime")]
    for name in built:
        if not (package / "cpp/prefix" / name).exists():
            sys.exit(f"the installation's prefix lacks {name}")


def check_numpy() -> None:
    operator = (sys.executable, "-c", OPERATOR)
    expect(["2 threads, 1 in the pool"], *operator, INFINI_OPS_THREADS="2")
    expect(["linked\n[0. 2.]"], sys.executable, "-c", PROVIDER)
    expect(["openblas"], COMMAND, "link")
    expect(["float32 lanes", "rms_norm"], COMMAND, "info")
    expect(['pip install ".[models]"'], COMMAND, "generate", "one", status=1)


def check_cpp(folder: Path) -> None:
    """Only the tools get a PATH, so a program has to find its libraries and Python unaided."""
    bare = ("env", "-i", f"INFINI_OPS_CACHE_DIR={os.environ['INFINI_OPS_CACHE_DIR']}")

    def build(line: str) -> None:
        path = f"PATH={COMMAND.parent}{os.pathsep}{os.environ['PATH']}"
        expect([], *bare, path, "sh", "-ec", f"cd {shlex.quote(str(folder))}; {line}")

    (folder / "main.cc").write_text(PROGRAM)
    squares = ["squares: 4 9"]
    build("c++ -std=c++17 main.cc $(infini config --cflags --libs)")
    expect(squares, *bare, folder / "a.out")
    build(
        'export PKG_CONFIG_PATH="$(infini config --prefix)/lib/pkgconfig"; '
        "c++ -std=c++17 main.cc -o b.out $(pkg-config --cflags --libs infiniops)"
    )
    expect(squares, *bare, folder / "b.out")

    # A library that Python loads uses the running interpreter, and so needs no libpython.
    build("c++ -std=c++17 -shared -fPIC main.cc -o main.so $(infini config --cflags --libs)")
    load = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).main())"
    expect(squares, *bare, sys.executable, "-c", load, folder / "main.so")

    example = shlex.quote(str(ROOT / "examples/cpp"))
    build(f'cmake -S {example} -B build -DCMAKE_PREFIX_PATH="$(infini config --prefix)"')
    build("cmake --build build")
    texts = ["caught: rms_norm: `weight`", "which is right"]
    expect(texts, *bare, folder / "build/transformer_block")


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
    parser.add_argument("--bare", metavar="GLIBC", help="the system is that of bare_install.py")
    options = parser.parse_args()
    package = Path(importlib.util.find_spec("infini").origin).parent
    check_files(package)
    if options.bare:
        check_bareness(options.bare)
        check_binaries(package)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["INFINI_OPS_CACHE_DIR"] = f"{folder}/cache"
        if options.models:
            check_models(Path(folder))
        else:
            check_numpy()
            if not options.bare:
                check_cpp(Path(folder))


if __name__ == "__main__":
    main()
