"""Chat with a language model. Ctrl-C stops an answer, and Ctrl-D leaves."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from infini.cli import generating
from infini.cli import options as shared
from infini.cli.options import CommandError
from infini.core import dtypes

if TYPE_CHECKING:
    from infini.engine.loop import Engine

_MAX_TOKENS = 2048
"""The most tokens in an answer, for a model that states no limit."""

_Message = dict[str, str]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", help="the system message", metavar="TEXT")
    generating.add_flags(parser)


def run(options: argparse.Namespace) -> int:
    generating.prepare("infini chat")
    from infini.engine import requests
    from infini.engine.drafts.loading import read_draft
    from infini.engine.sizing import make_engine
    from infini.loaders.config import read_config
    from infini.loaders.generation import read_defaults
    from infini.loaders.sources import open_model
    from infini.loaders.text import Text
    from infini.loaders.weights import read_weights

    shared.use_threads(options)
    model = open_model(options.model)
    config, text = read_config(model), Text(model)
    if not text.has_chat_template:
        raise CommandError(f"{options.model} has no chat template; `infini generate` needs none")
    defaults = {"max_tokens": _MAX_TOKENS} | read_defaults(model, requests.checked_setting)
    draft = read_draft(options.draft, config, text)
    dtype = dtypes.BY_NAME.get(options.dtype)
    weights = read_weights(model, config, dtype, options.quantize, pack=True)
    engine = make_engine(config, weights, text, options.kv_cache, draft=draft)
    conversation = _Conversation(engine, options.system, defaults | generating.settings_of(options))
    status = 0
    for line in _lines():
        try:
            if line.strip():
                conversation.answer(line)
        except KeyboardInterrupt:
            print(flush=True)
        except CommandError as error:
            _note(str(error))
            status = int(not sys.stdin.isatty())
    return status


def _lines() -> Iterator[str]:
    source = generating.standard_input()
    if not (source.isatty() and sys.stdout.isatty()):
        yield from map(generating.without_file_marks, source)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # With it, `input` has editing and a history.
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print("\n(Ctrl-D leaves)")
        except EOFError:
            print()
            return


class _Conversation:
    """Each turn submits all the messages, and the engine finds the earlier ones in its cache."""

    def __init__(self, engine: "Engine", system: str | None, settings: dict[str, Any]) -> None:
        self._engine, self._settings = engine, settings
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[_Message] = []

    def answer(self, line: str) -> None:
        from infini.engine.requests import make_request

        turns, prompt = self._fitted([*self._turns, {"role": "user", "content": line}])
        pieces = []
        try:
            for piece in self._engine.stream([make_request(prompt, self._settings)]):
                pieces.append(piece.text)
                generating.show(piece.text)
        finally:
            if pieces:  # The model is to know what the user has seen of an interrupted answer.
                self._turns = [*turns, {"role": "assistant", "content": "".join(pieces)}]
        print(flush=True)
        if piece.finish_reason == "length":
            is_full = len(pieces) < self._settings["max_tokens"]
            _note(f"the answer was cut short by {'the context' if is_full else '--max-tokens'}")

    def _fitted(self, turns: list[_Message]) -> tuple[list[_Message], list[int]]:
        """Forgets the oldest exchanges until there is room for an answer. That makes the cache
        useless, so it forgets half of them at a time."""
        from infini.engine.requests import checked_prompt

        runner, given = self._engine.runner, len(turns)
        room = runner.context - max(1, min(self._settings["max_tokens"], runner.context // 4))
        while True:
            (prompt,) = self._engine.text.encode_chats([self._system + turns])
            if len(prompt) <= room or len(turns) == 1:
                break
            turns = turns[(len(turns) + 2) // 4 * 2 :]
        try:
            checked_prompt(prompt, runner.model.config, runner.context)
        except ValueError as error:
            raise CommandError(f"this message is left out: {error}") from None
        if len(turns) < given:
            _note(f"the context is full, so the oldest {given - len(turns)} messages are forgotten")
        return turns, prompt


def _note(text: str) -> None:
    print(f"infini: {text}", file=sys.stderr)
