"""Tiny random GPTQ and AWQ checkpoints.

Those projects' packages are too large to install for tests, so the packers here stand in for them.
A test holds these to the words that the real ones wrote.
"""

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from tests.support.models import edit_json, save_model

SIZES = {"hidden_size": 128, "intermediate_size": 192, "spread": 0.08}
"""With groups of 128, the last group of `down_proj` is short."""


def pack_rows(values, bits):
    stream = np.unpackbits(
        values.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little"
    )
    return np.packbits(stream.reshape(len(values), -1), axis=1, bitorder="little").view(np.int32)


def pack_gptq(codes, zeros, bits, format="gptq"):
    codes, zeros = np.ascontiguousarray(codes), np.ascontiguousarray(zeros.T)
    qzeros = pack_rows(zeros, bits)
    if format == "gptq" and bits == 3:
        qzeros = pack_rows((zeros - 1) % 8, bits)
    elif format == "gptq":
        qzeros -= pack_rows(np.ones_like(zeros), bits)
    return {"qweight": pack_rows(codes, bits).T, "qzeros": qzeros}


def pack_awq(codes, zeros):
    channels = np.arange(len(codes)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    return {
        name: pack_rows(np.ascontiguousarray(values[channels].T), 4)
        for name, values in (("qweight", codes), ("qzeros", zeros))
    }


def edit_tensors(folder, changes):
    """`None` removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: np.array(each, order="C") for name, each in tensors.items() if each is not None}
    save_file(kept, folder / "model.safetensors")


def matrices_of(model):
    """Views of the layers' matrices, with the experts one by one as in Qwen3-MoE."""
    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear):
            yield name, module.weight.data
        elif name.endswith(".experts"):
            for number, down in enumerate(module.down_proj.data):
                gate, up = module.gate_up_proj.data[number].chunk(2)
                for role, matrix in (("gate", gate), ("up", up), ("down", down)):
                    yield f"{name}.{number}.{role}_proj", matrix


def save_quantized(folder, config, settings_of=lambda name: {}, architecture="llama", **changes):
    """Returns the float64 model with the checkpoint's values. `settings_of` a layer's name gives
    what differs from `config` for it, or `None` to leave it in floats."""
    model = save_model(folder, architecture, **{**SIZES, **changes})
    random, tensors = np.random.default_rng(0), {}
    for name, matrix in matrices_of(model):
        if settings_of(name) is None:
            continue
        settings = config | settings_of(name)
        bits, (rows, columns) = settings["bits"], matrix.shape
        groups = np.arange(columns) // (columns if (size := settings["group_size"]) < 0 else size)
        if settings.get("desc_act"):
            groups = np.random.default_rng(settings.get("seed", 0)).permutation(groups)
        grid = rows, groups.max() + 1
        zeros = random.permutation(np.prod(grid)).reshape(grid) % (1 << bits)
        if settings.get("sym"):
            zeros[:] = 1 << bits - 1
        codes = random.integers(1 << bits, size=(rows, columns))
        scales = (random.uniform(0.1, 0.2, grid) / (1 << bits)).astype(np.float16)
        values = (codes - zeros[:, groups]) * scales[:, groups].astype(np.float64)
        matrix[:] = torch.from_numpy(values)
        if config["quant_method"] == "awq":
            packed = pack_awq(codes, zeros)
        else:
            packed = pack_gptq(codes, zeros, bits, settings.get("checkpoint_format", "gptq"))
            packed["g_idx"] = groups.astype(np.int32)
        packed |= {"scales": scales.T, "weight": None}
        tensors |= {f"{name}.{part}": tensor for part, tensor in packed.items()}
    edit_tensors(folder, tensors)
    edit_json(folder / "config.json", quantization_config=config)
    return model
