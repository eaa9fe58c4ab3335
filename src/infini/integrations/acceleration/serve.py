"""`transformers serve` with accelerated models. Run it with `python -m`, and the same arguments."""

import functools
from typing import Any

import transformers
import typer
from transformers.cli import serve

from infini.formats.mixtures import MIXTURES
from infini.integrations.acceleration import accelerate, batching


class Loader:
    """The server has no hook for a loaded model, but sends its loader to the model's process."""

    def __init__(self, loader: Any, quantize: str | None) -> None:
        self._loader, self._quantize = loader, quantize

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def load_model_and_processor(self, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        model, processor = self._loader.load_model_and_processor(*arguments, **keywords)
        accelerate(model, self._quantize)
        return model, processor


class Serve(serve.Serve):
    """`transformers serve` on infini's kernels. --quantization also takes q8_0, q4_0 and q4_k."""

    # typer reads the options from the signature.
    @functools.wraps(serve.Serve.__init__)  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        is_ours = options.get("quantization") in MIXTURES
        self._quantize = options.pop("quantization") if is_ours else None
        super().__init__(**options)

    @property
    def loader(self) -> Any:
        return self._loader

    @loader.setter
    def loader(self, loader: Any) -> None:
        self._loader = Loader(loader, self._quantize)


if __name__ == "__main__":
    if batching.transformers_version() < (5, 25):
        raise SystemExit(f"this needs transformers 5.25 or later, got {transformers.__version__}")
    typer.run(Serve)
