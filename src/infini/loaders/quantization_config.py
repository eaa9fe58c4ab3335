"""Reads how a safetensors checkpoint is quantised.

A configuration picks out layers with regular expressions, which could run for ever. We run none.
We collect all the settings that it offers, and each layer's tensors show which of them it has.
"""

from typing import NamedTuple

from infini.loaders.fields import Fields
from infini.loaders.files import ModelFiles

WHOLE = 1 << 30
"""The side of a tile that spans all the rows or all the columns."""
_BITS = (2, 3, 4, 8)
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
)


class Scheme(NamedTuple):
    method: str
    bits: set[int]
    tiles: set[tuple[int, int]]
    """How many rows and columns may share a scale."""
    stores_zeros_less_one: bool = False
    needs_zeros: bool = False
    needs_groups: bool = False
    """Whether every layer has to list the group of each column, as with act-order."""


def read_scheme(files: ModelFiles) -> Scheme | None:
    config = Fields(files, "config.json", files.read_json("config.json"))
    if not config.get("quantization_config"):
        return None
    fields = config.nested("quantization_config")
    fields.unset("kv_cache_scheme")
    return _READERS[fields.choice("quant_method", tuple(_READERS), any_case=True)](fields)


def read_gptq_file(files: ModelFiles) -> Scheme:
    """Old GPTQ folders have nothing on it in `config.json`."""
    name = "quantize_config.json"
    fields = Fields(files, name, files.read_json(name))
    fields.choice("quant_method", ("gptq",), "gptq")
    return _gptq(fields)


def _gptq(fields: Fields) -> Scheme:
    fields.unset("is_marlin_format")
    key = "checkpoint_format" if fields.get("checkpoint_format") else "format"
    format = fields.choice(key, ("gptq", "gptq_v2"), "gptq", any_case=True)
    return _grouped("gptq", fields, _BITS)._replace(
        stores_zeros_less_one=format == "gptq",
        needs_groups=fields.flag("desc_act") and not fields.flag("static_groups"),
    )


def _awq(fields: Fields) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        fields.choice(key, ("gemm",), "gemm", any_case=True)
    fields.require(fields.get("backend") != "llm-awq", "backend", "to be AutoAWQ's")
    return _grouped("awq", fields, (4,))


def _grouped(method: str, fields: Fields, known_bits: tuple[int, ...]) -> Scheme:
    fields.unset("rotation", "adapter")
    fields.choice("pack_dtype", ("int32",), "int32")
    scheme, dynamic = Scheme(method, set(), set()), fields.nested("dynamic")
    for each in (fields, *map(dynamic.nested, dynamic.values)):
        scheme.bits.add(_bits(each, "bits", known_bits, fields.get("bits", 4)))
        scheme.tiles.add((1, _group_size(each, fields.get("group_size", 128))))
    return scheme


def _compressed_tensors(fields: Fields) -> Scheme:
    fields.unset("transform_config", "moe_sparsity_config")
    if fields.get("sparsity_config"):
        fields.nested("sparsity_config").choice("format", ("dense",))
    fields.choice("format", _COMPRESSED_FORMATS)
    groups = fields.nested("config_groups")
    all_weights = []
    for group in map(groups.nested, groups.values):
        group.choice("format", _COMPRESSED_FORMATS, fields.get("format"))
        group.unset("output_activations")
        if group.get("weights"):
            all_weights.append(group.nested("weights"))
    fields.require(bool(all_weights), "config_groups", "a group with 'weights'")
    bits = set()
    for weights in all_weights:
        is_float = weights.choice("type", ("int", "float"), "int", any_case=True) == "float"
        bits.add(_bits(weights, "num_bits", (8,) if is_float else _BITS, 8))
    return Scheme(
        "compressed-tensors",
        bits,
        set(map(_compressed_tile, all_weights)),
        needs_zeros=not any(each.flag("symmetric", True) for each in all_weights),
        needs_groups=all(each.get("actorder") in (True, "group") for each in all_weights),
    )


def _compressed_tile(weights: Fields) -> tuple[int, int]:
    implied = "tensor" if weights.get("group_size") is None else "group"
    known = ("tensor", "channel", "group", "block")
    strategy = weights.choice("strategy", known, implied, any_case=True)
    if strategy == "block":
        return weights.pair("block_structure")
    if strategy == "group":
        return 1, _group_size(weights, None)
    return WHOLE if strategy == "tensor" else 1, WHOLE


def _fp8(fields: Fields) -> Scheme:
    block = fields.pair("weight_block_size", [128, 128])
    return Scheme("fp8", {8}, {block, (1, WHOLE), (WHOLE, WHOLE)})


def _bits(fields: Fields, key: str, known: tuple[int, ...], default: int) -> int:
    fields.require(fields.get(key, default) in known, key, f"one of {', '.join(map(str, known))}")
    return fields.size(key, default)


def _group_size(fields: Fields, default: int | None) -> int:
    return WHOLE if fields.get("group_size", default) == -1 else fields.size("group_size", default)


_READERS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors, "fp8": _fp8}
