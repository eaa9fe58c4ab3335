"""GGUF files, written by the `gguf` package."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType


def write_gguf(path, metadata=(), tensors=(), architecture="llama", shard_tensors=0, **options):
    """Returns the paths of the shards, each with at most `shard_tensors` tensors, if that is set.

    A tensor is a float array, or a format's name and its bytes, such as ("q4_0", uint8 rows).
    """
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors, **options)
    for key, value in dict(metadata).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), GGUFValueType.ARRAY, _value_type(value))
        else:
            writer.add_key_value(key, value, _value_type(value))
    for name, tensor in dict(tensors).items():
        format, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=format and GGMLQuantizationType[format.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def _value_type(value):
    if isinstance(value, np.ndarray | np.generic):
        return GGUFValueType[value.dtype.name.upper()]
    is_count = type(value) is int and value >= 0
    return GGUFValueType.UINT32 if is_count else GGUFValueType.get_type(value)


def quantized(weight, format):
    """A tensor for `write_gguf`, in one of the formats that the `gguf` package can produce."""
    return format, gguf.quants.quantize(weight, GGMLQuantizationType[format.upper()])


def tokenizer_metadata(tokenizer, pre="gpt-2", size=0, template=None, **keys):
    """The keys of a byte-level `tokenizers.Tokenizer`, padded to `size` tokens.

    `keys` go under "tokenizer.ggml.", such as `eos_token_id`.
    """
    tokens = [tokenizer.id_to_token(id) for id in range(tokenizer.get_vocab_size())]
    types = [TokenType.NORMAL] * len(tokens) + [TokenType.UNUSED] * (size - len(tokens))
    tokens += [f"[PAD{id}]" for id in range(len(tokens), size)]
    for id, token in tokenizer.get_added_tokens_decoder().items():
        types[id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    merges = [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": np.array(types, np.int32),
        **({"merges": merges} if merges else {}),
        **keys,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | ({"tokenizer.chat_template": template} if template else {})
