"""Checkpoints with integer weights, in their published formats."""

import json
import re
from dataclasses import dataclass

import torch
from safetensors.torch import load_file

from .checkpoints import edit_config
from .quantized import LAYER_MATRICES, write_like

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
SIDE_FILES = {"awq": "quant_config.json", "gptq": "quantize_config.json"}


@dataclass(frozen=True)
class Packing:
    tool: str  # "awq", "gptq", "gptq_v2", or compressed-tensors' "w4a16" or "w8a8".
    group: int = 128  # -1: a whole row.
    symmetric: bool = False
    desc_act: bool = False
    side_file: bool = False  # In place of config.json's section.
    by_library: bool = False  # compressed-tensors rounds, packs and unpacks.

    @property
    def bits(self):
        return 8 if self.tool == "w8a8" else 4


def words(nibbles, order=range(8)):
    """Packs the last dimension."""
    eights = torch.nn.functional.pad(nibbles.long(), (0, -nibbles.shape[-1] % 8))
    return (eights.unflatten(-1, (-1, 8))[..., order] << torch.arange(0, 32, 4)).sum(-1).int()


def choose_codes(weight, packing, seed):
    """Codes [N, K], scales and zeros [N, G], and each input's group. Scales differ twofold."""
    rows, cols = weight.shape
    generator = torch.Generator().manual_seed(seed)
    groups = torch.arange(cols) // (cols if packing.group < 0 else packing.group)
    if packing.desc_act:
        groups = groups[torch.randperm(cols, generator=generator)]
    shape = (rows, int(groups.max()) + 1)
    middle = 2 ** (packing.bits - 1)
    largest = weight.abs().amax(-1, keepdim=True).clamp(min=1e-3)
    scales = (largest / middle * (0.6 + 0.6 * torch.rand(shape, generator=generator))).bfloat16()
    scales = scales.half().float()
    zeros = torch.full(shape, middle)
    if not packing.symmetric:
        zeros = torch.randint(5, 12, shape, generator=generator)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2 * middle - 1)
    return codes.long(), scales, zeros, groups


def pack(packing, codes, scales, zeros, groups):
    if packing.tool == "awq":
        packed = {"qweight": words(codes.T, AWQ_ORDER), "qzeros": words(zeros.T, AWQ_ORDER)}
        return packed | {"scales": scales.T.half()}
    if packing.tool.startswith("gptq"):
        stored = zeros - int(packing.tool == "gptq")
        packed = {"qweight": words(codes).T, "qzeros": words(stored.T), "scales": scales.T.half()}
        return packed | {"g_idx": groups.int(), "bias": torch.zeros(len(codes)).half()}
    if packing.tool == "w8a8":
        return {"weight": (codes - 128).char(), "weight_scale": scales.bfloat16()}
    packed = {"weight_packed": words(codes), "weight_shape": torch.tensor(codes.shape)}
    if not packing.symmetric:
        packed["weight_zero_point"] = words(zeros.T).T
    if packing.desc_act:
        packed["weight_g_idx"] = groups.int()
    return packed | {"weight_scale": scales.bfloat16()}


def _config(packing):
    if packing.tool == "awq":
        if packing.side_file:
            return {"w_bit": 4, "q_group_size": packing.group, "version": "GEMM"}
        return {"quant_method": "awq", "bits": 4, "group_size": packing.group, "version": "gemm"}
    if packing.tool.startswith("gptq"):
        config = {"bits": 4, "group_size": packing.group, "checkpoint_format": packing.tool}
        config |= {"sym": packing.symmetric, "desc_act": packing.desc_act}
        return config if packing.side_file else config | {"quant_method": "gptq"}
    weights = {"num_bits": packing.bits, "type": "int", "symmetric": packing.symmetric}
    weights |= {"strategy": "channel"}
    if packing.group > 0:
        weights |= {"strategy": "group", "group_size": packing.group}
    if packing.desc_act:
        weights["actorder"] = "group"
    group = {"targets": ["Linear"], "weights": weights}
    if packing.bits == 8:
        group["input_activations"] = weights | {"strategy": "token", "dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized" if packing.bits == 8 else "pack-quantized",
        "config_groups": {"group_0": group},
    }


def _by_library(packing, weight, scales, zeros):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    config = _config(packing)
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    points = (zeros - 2 ** (packing.bits - 1)).char()
    state = {"weight": weight, "weight_scale": scales, "weight_zero_point": points}
    packed = compressor.compress(state, scheme)
    return packed, compressor.decompress(packed, scheme)["weight"]


def _input_of(module):
    """Modules that read the same input have the same order, as calibration gives them."""
    return sum(re.sub(r"([qkv]|gate|up)_proj$", "", module).encode())


def write_integers(source, folder, packing, modules=LAYER_MATRICES, seed=0):
    """Writes the model in `source` to `folder`, and returns the weights that it means."""
    tensors = load_file(source / "model.safetensors")
    meant = {}
    for name in sorted(tensors):
        module = name.removesuffix(".weight")
        if not re.search(modules, module):
            continue
        weight = tensors.pop(name).float()
        codes, scales, zeros, groups = choose_codes(weight, packing, seed + _input_of(module))
        if packing.by_library:
            packed, meant[module] = _by_library(packing, weight, scales, zeros)
        else:
            packed = pack(packing, codes, scales, zeros, groups)
            meant[module] = (codes - zeros[:, groups]) * scales[:, groups]
        for suffix, tensor in packed.items():
            tensors.setdefault(f"{module}.{suffix}", tensor.contiguous())  # A true bias stays.
    write_like(source, folder, tensors)
    if packing.side_file:
        (folder / SIDE_FILES[packing.tool[:4]]).write_text(json.dumps(_config(packing)))
    else:
        edit_config(folder, quantization_config=_config(packing))
    return meant
