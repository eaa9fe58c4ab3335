"""Between text and tokens: the tokenizer and the chat template."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from infini.models.files import ModelFiles

_TOKENIZER, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"


class Text:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        path = files.path(_TOKENIZER)
        try:
            self._tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises no narrower type.
            raise files.error(_TOKENIZER, f"cannot be read: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, prompt: str, as_chat: bool) -> list[int]:
        """A model that has no chat template gets the prompt as it is."""
        chat = self._render_chat(prompt) if as_chat else None
        encoding = self._tokenizer.encode(chat or prompt, add_special_tokens=not chat)
        return list(encoding.ids)

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Whole characters, as the tokens that follow `prompt` complete them."""
        stream = DecodeStream(skip_special_tokens=True)
        for token in prompt[-8:]:  # Whether a token starts with a space can depend on these.
            stream.step(self._tokenizer, token)
        return filter(None, (stream.step(self._tokenizer, token) for token in tokens))

    def _render_chat(self, prompt: str) -> str | None:
        settings = self._files.read_json(_SETTINGS, required=False)
        path = None if settings.get("chat_template") else self._files.find(_TEMPLATE)
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            source = path.read_text("utf-8-sig") if path else settings.get("chat_template")
            if isinstance(source, list):
                source = {entry["name"]: entry["template"] for entry in source}["default"]
            return source and sandbox.from_string(source).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                tools=None,
                raise_exception=_raise,
                strftime_now=lambda form: datetime.datetime.now().strftime(form),
                **_special_tokens(settings),
            )
        except Exception as error:  # A template is a program, and can raise anything.
            problem = f"the chat template failed ({error}); --raw skips it"
            raise self._files.error(_TEMPLATE if path else _SETTINGS, problem) from None


def _special_tokens(settings: dict[str, Any]) -> dict[str, object]:
    return {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and value
    }


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
