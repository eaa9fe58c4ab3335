"""`infini.LLM`: checks a caller's arguments, and hands them to the engine."""

import contextlib
import os
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from infini.core import dtypes
from infini.core.errors import require_extra
from infini.engine import requests
from infini.engine.progress import progress
from infini.engine.requests import blaming
from infini.engine.results import Piece, Result, collect
from infini.engine.sizing import make_engine
from infini.formats.mixtures import MIXTURES
from infini.models.kv_cache import KINDS
from infini.runtime import recording
from infini.runtime.forking import delays_fork

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DTYPES = ("auto", "bfloat16", "float16", "float32")

_Value = TypeVar("_Value")
_Each: TypeAlias = Sequence[_Value | None] | NDArray[Any] | _Value | None
_Ids = Sequence[int] | NDArray[Any]
_Prompts = str | _Ids | Sequence[str | _Ids]
_Conversation = Sequence[Mapping[str, Any]]
_Messages = _Conversation | Sequence[_Conversation]
_Stream = Generator[Piece, None, None]


class _Settings(TypedDict, total=False):
    max_tokens: _Each[int]
    temperature: _Each[float]
    top_k: _Each[int]
    top_p: _Each[float]
    min_p: _Each[float]
    repetition_penalty: _Each[float]
    presence_penalty: _Each[float]
    frequency_penalty: _Each[float]
    seed: _Each[int]
    stop: _Each[str | Sequence[str]]
    ignore_eos: _Each[bool]
    logprobs: _Each[int]


class LLM:
    """A language model that generates text for many prompts at once, on our CPU kernels.

    A request's tokens do not depend on the requests beside it, nor on those before it.
    """

    @delays_fork
    def __init__(
        self,
        model: str | os.PathLike[str],
        dtype: str = "auto",
        quantize: str | None = None,
        kv_cache: str = "auto",
        *,
        kv_cache_tokens: int | None = None,
        draft: str | os.PathLike[str] | None = None,
    ) -> None:
        """`model` is a Hub id, a folder or a GGUF file. `quantize` rounds float weights to "q8_0",
        "q4_0" or "q4_k". `kv_cache` is the type of the cached keys and values, and
        `kv_cache_tokens` how many tokens they may cover, over all sequences.

        `draft` is a smaller model with the same vocabulary, or "lookup" for the text so far. It
        guesses tokens ahead, which makes decoding quicker and changes no token.
        """
        require_extra("LLM", "models")
        from infini.engine.drafts.loading import read_draft
        from infini.loaders.config import read_config
        from infini.loaders.generation import read_defaults
        from infini.loaders.sources import open_model
        from infini.loaders.text import Text
        from infini.loaders.weights import read_weights

        with blaming("LLM"), recording.paused():
            source = _checked_source("model", model)
            draft = None if draft is None else _checked_source("draft", draft)
            _check_choice("dtype", dtype, _DTYPES)
            _check_choice("quantize", quantize, (None, *MIXTURES))
            _check_choice("kv_cache", kv_cache, KINDS)
            if kv_cache_tokens is not None:
                kv_cache_tokens = requests.whole_number("kv_cache_tokens", kv_cache_tokens)
            files = open_model(source)
            self._config, self._text = read_config(files), Text(files)
            self._defaults = read_defaults(files, requests.checked_setting)
            drafts = read_draft(draft, self._config, self._text)
            chosen = dtypes.BY_NAME.get(dtype)
            weights = read_weights(files, self._config, chosen, quantize, pack=True)
        self._engine = make_engine(
            self._config, weights, self._text, kv_cache, kv_cache_tokens, drafts
        )

    @overload
    def generate(
        self, prompts: _Prompts, *, stream: Literal[False] = False, **settings: "Unpack[_Settings]"
    ) -> list[Result]: ...
    @overload
    def generate(
        self, prompts: _Prompts, *, stream: Literal[True], **settings: "Unpack[_Settings]"
    ) -> _Stream: ...
    def generate(
        self, prompts: _Prompts, *, stream: bool = False, **settings: "Unpack[_Settings]"
    ) -> list[Result] | _Stream:
        """Continues each prompt, which is a string, taken as it is, or a list of token ids.

        Returns a result for each, in order. With `stream`, it returns an iterator of their pieces.

        The settings are `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`,
        `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `seed`, `stop`, `ignore_eos`
        and `logprobs`. Each is one value, or a list with one for each request. A list of strings as
        `stop` holds for all requests, and a list of lists gives each its own. `None` stands for
        the model's default. With `logprobs=n`, a result has each token's log-probability, and those
        of the `n` likeliest tokens in its place.
        """
        with blaming("generate"):
            split = requests.split_prompts(prompts)
            each = requests.settings_of_each(len(split), settings, self._defaults)
            checked = self._requests(split, each)
        return self._run(checked, stream)

    @overload
    def chat(
        self,
        messages: _Messages,
        *,
        stream: Literal[False] = False,
        **settings: "Unpack[_Settings]",
    ) -> list[Result]: ...
    @overload
    def chat(
        self, messages: _Messages, *, stream: Literal[True], **settings: "Unpack[_Settings]"
    ) -> _Stream: ...
    def chat(
        self, messages: _Messages, *, stream: bool = False, **settings: "Unpack[_Settings]"
    ) -> list[Result] | _Stream:
        """Answers one conversation, or each of a list, through the model's chat template.

        A conversation is a list of dicts, such as `{"role": "user", "content": "Hello"}`. The
        settings and the results are those of `generate`.
        """
        with blaming("chat"):
            split = requests.split_conversations(messages)
            each = requests.settings_of_each(len(split), settings, self._defaults)
            checked = self._requests(self._text.encode_chats(split) if split else [], each)
        return self._run(checked, stream)

    def logits(self, token_ids: _Ids) -> NDArray[np.float32]:
        """Returns `[tokens, vocabulary]`, where row `i` scores the token after `token_ids[i]`."""
        with blaming("logits"):
            context = self._engine.runner.context
            ids = requests.checked_prompt(token_ids, self._config, context, new_tokens=0)
        with progress(len(ids), "token") as report:
            return self._engine.logits(ids, report)

    def _requests(self, prompts: list[Any], each: list[dict[str, Any]]) -> list[requests.Request]:
        checked, context = [], self._engine.runner.context
        for index, (prompt, settings) in enumerate(zip(prompts, each, strict=True)):
            with blaming(f"request {index}"):
                if isinstance(prompt, str):
                    prompt = self._text.encode(prompt, requests.far_too_many(context))
                ids = requests.checked_prompt(prompt, self._config, context)
            checked.append(requests.make_request(ids, settings))
        return checked

    def _run(self, checked: list[requests.Request], stream: bool) -> list[Result] | _Stream:
        if stream:
            return self._engine.stream(checked)
        prompts = [request.prompt for request in checked]
        with (
            progress(len(checked), "request") as report,
            contextlib.closing(self._engine.stream(checked, report)) as pieces,
        ):
            return collect(prompts, pieces)


def _checked_source(name: str, value: object) -> str:
    source = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(source, str):
        raise TypeError(f"`{name}` needs a string or a path, got {type(value).__name__}")
    # A path never means the word "lookup".
    return os.path.abspath(source) if source == "lookup" != value else source


def _check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        shown = ", ".join(map(repr, choices))
        raise ValueError(f"`{name}` needs one of {shown}, got {value!r:.80}")
