"""Turns a caller's prompts and settings into requests, or says which one is wrong."""

import contextlib
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from infini.core.errors import suggestion
from infini.engine import sampler
from infini.engine.sampler import Sampling
from infini.loaders.files import ModelError
from infini.models.config import Config

MAX_TOKENS = 256
"""The default, for a model that states none."""


class Request(NamedTuple):
    prompt: list[int]
    sampling: Sampling
    max_tokens: int = MAX_TOKENS
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None


SETTINGS = (*Sampling._fields, *Request._field_defaults)


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Puts the subject before the message of a caller's mistake, and gives it a public type."""
    try:
        yield
    except (TypeError, ValueError, ModelError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{subject}: {error}") from None


def plain(value: Any) -> Any:
    """Python's own values for an array, a tensor or a NumPy scalar, and a list for its kin."""
    if isinstance(value, tuple | range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def split_prompts(prompts: object) -> list[Any]:
    items = plain(prompts)
    if isinstance(items, str):
        return [items]
    if not isinstance(items, list):
        rule = "a string, a list of token ids, or a list of those"
        raise TypeError(f"`prompts` needs {rule}, got {type(prompts).__name__}")
    return [items] if items and isinstance(plain(items[0]), numbers.Number) else items


def split_conversations(messages: object) -> list[Any]:
    if not isinstance(messages, list | tuple):
        rule = "a list of dicts with a role and a content, or a list of such lists"
        raise TypeError(f"`messages` needs {rule}, got {type(messages).__name__}")
    split = [messages] if messages and isinstance(messages[0], Mapping) else list(messages)
    for index, conversation in enumerate(split):
        # A template takes a missing key for an empty text, so a misspelled one would go unnoticed.
        for message in conversation if isinstance(conversation, list | tuple) else ():
            if not isinstance(message, Mapping):
                continue
            keys = [key for key, value in message.items() if value is not None]
            if "role" not in keys or {"content", "tool_calls"}.isdisjoint(keys):
                rule = "needs a 'role' and a 'content' in each message"
                raise ValueError(f"conversation {index} {rule}, got {keys!r:.80}")
    return split


def token_ids(prompt: object, vocabulary: int) -> list[int]:
    """Returns a copy."""
    ids = plain(prompt)
    if not isinstance(ids, list):
        raise TypeError(f"the prompt needs to be a list of token ids, got {type(prompt).__name__}")
    if not ids:
        raise ValueError("the prompt is empty")
    ids = [id if type(id) is int else plain(id) for id in ids]
    for place, id in enumerate(ids):
        if not isinstance(id, int) or isinstance(id, bool):
            raise TypeError(f"token {place} of the prompt needs to be an int, got {id!r:.80}")
        if not 0 <= id < vocabulary:
            shown = id if id.bit_length() < 128 else "a huge int"
            raise ValueError(
                f"token {place} of the prompt needs an id from 0 to {vocabulary - 1}, got {shown}"
            )
    return ids


def describe_context(config: Config, context: int) -> str:
    """`context` is less than the model's if the KV cache holds less."""
    if context < config.context:
        return f"{context} tokens, the size of the KV cache"
    cause = f", the {config.context_key!r} of its config.json" if config.context_key else ""
    return f"{context} tokens{cause}"


def far_too_many(context: int) -> int:
    """A text whose start has more tokens cannot fit, however the rest changes the last of them."""
    return 2 * context + 4096


def checked_prompt(prompt: object, config: Config, context: int, new_tokens: int = 1) -> list[int]:
    ids = token_ids(prompt, config.vocabulary)
    if len(ids) + new_tokens > context:
        room = describe_context(config, context)
        hint = "; `kv_cache_tokens` sets it" * (context < config.context)
        most = far_too_many(context)
        size = f"over {most}" if len(ids) > most else len(ids)
        raise ValueError(
            f"the prompt has {size} tokens, and the model's context holds {room}{hint}"
        )
    return ids


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"`{name}` needs an int, got {value!r:.80}")
    if (number := int(value)) < least:
        raise ValueError(f"`{name}` needs to be at least {least}, got {sampler.shown(number)}")
    return number


def checked_setting(name: str, value: Any) -> Any:
    if name == "max_tokens":
        return whole_number(name, value)
    if name == "logprobs":
        return whole_number(name, value, least=0)
    if name == "ignore_eos":
        if not isinstance(value, bool):
            raise TypeError(f"`ignore_eos` needs True or False, got {value!r:.80}")
        return value
    if name == "stop":
        strings = [value] if isinstance(value, str) else value
        if not isinstance(strings, list) or not all(isinstance(each, str) for each in strings):
            raise TypeError(f"`stop` needs a string or a list of strings, got {value!r:.80}")
        if not all(strings):
            raise ValueError("`stop` needs strings that are not empty, got ''")
        return tuple(strings)
    return sampler.checked_value(name, value)


def settings_of_each(
    count: int, given: Mapping[str, object], defaults: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """A list gives each request its own value, and `None` stands for the default."""
    each = [dict(defaults) for _ in range(count)]
    for name, value in given.items():
        if name not in SETTINGS:
            raise TypeError(f"`{name}` is not a setting{suggestion(name, SETTINGS)}")
        values = plain(value)
        if not isinstance(values, list) or (name == "stop" and _has_only_strings(values)):
            if values is not None:
                with blaming("request 0" + " and all others" * (count > 1)):
                    shared = checked_setting(name, values)
                for settings in each:
                    settings[name] = shared
            continue
        if len(values) != count:
            raise ValueError(
                f"`{name}` needs one value, or one for each of the {count} requests, "
                f"got {len(values)}"
            )
        for index, own in enumerate(values):
            if own is not None:
                with blaming(f"request {index}"):
                    each[index][name] = checked_setting(name, plain(own))
    return each


def _has_only_strings(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


def make_request(prompt: list[int], settings: Mapping[str, Any]) -> Request:
    """A request with no seed gets a fresh one."""
    own = {name: value for name, value in settings.items() if name in Request._fields}
    rest = {name: value for name, value in settings.items() if name not in own}
    return Request(prompt, sampler.checked(**rest), **own)
