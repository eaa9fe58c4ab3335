"""Tiny random checkpoints that compressed-tensors writes, and FP8 ones."""

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import SIZES, matrices_of
from tests.support.models import edit_json, save_model

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
CHANNEL, TENSOR = {"strategy": "channel"}, {"strategy": "tensor"}
FLOAT, ASYMMETRIC = {"type": "float"}, {"symmetric": False}


def group(weights, activations=None, targets=("Linear",)):
    return {"targets": targets, "weights": weights, "input_activations": activations}


def save_compressed(folder, *groups, ignore=("lm_head",), **changes):
    """Returns a float64 model with the values that the library decompresses."""
    exact = save_model(folder, **SIZES | changes)
    model = type(exact).from_pretrained(folder, dtype=torch.float32)
    groups = {f"group_{number}": each for number, each in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        settings = module.quantization_scheme.weights
        levels = 1 << settings.num_bits
        module.weight_scale.data.uniform_(0.2 / levels, 0.4 / levels)
        if not settings.symmetric:
            zeros = module.weight_zero_point.data
            zeros[:] = (
                torch.randperm(zeros.numel()).reshape(zeros.shape) + 5
            ) % levels - levels // 2
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for name, parameter in exact.named_parameters():
        parameter.data = model.get_parameter(name).double()
    return exact


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def save_float8(folder, block=None, architecture="llama", **changes):
    """Returns the float64 model with the checkpoint's values. Without a block, each matrix has one
    scale."""
    model, changed = save_model(folder, architecture, **SIZES | changes), {}
    for name, matrix in matrices_of(model):
        places = (
            torch.arange(n) // size
            for n, size in zip(matrix.shape, block or matrix.shape, strict=True)
        )
        rows, columns = places
        scales = torch.empty(rows[-1] + 1, columns[-1] + 1).uniform_(0.005, 0.02)
        spread = scales[rows][:, columns].double()
        changed[f"{name}.weight"] = codes = (matrix / spread).to(torch.float8_e4m3fn)
        matrix[:] = codes.double() * spread
        if block:
            changed[f"{name}.weight_scale_inv"] = scales
        else:
            changed[f"{name}.weight_scale"] = scales.reshape(())
            changed[f"{name}.input_scale"] = torch.tensor(3.0)
    edit_tensors(folder, lambda tensors: tensors.update(changed))
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=config)
    return model
