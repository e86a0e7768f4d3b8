"""Quantized checkpoints in their published formats, and 8-bit arithmetic in transformers."""

import json
import re
from dataclasses import dataclass, field
from itertools import starmap

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from .checkpoints import edit_config
from .reference import Reference

FP8 = torch.float8_e4m3fn
LARGEST = {"fp8": 448, "int8": 127}
BLOCK = 128
LAYER_MATRICES = r"_proj(_with_mqa)?$"
AFTER_A_NORM = r"([qkv]_proj|q_[ab]_proj|_with_mqa|gate_proj|up_proj|lm_head)$"
DEEPSEEK = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


@dataclass(frozen=True)
class Format:
    """How a tool stores FP8. The fields after `shared_by` default to DeepSeek's choices."""

    config: dict
    shared_by: str  # What has one scale: a "tensor", a "row" or a "block".
    name: str = "weight_scale_inv"
    dtype: torch.dtype = torch.float32
    shape: tuple | None = None  # Of the scales, if it is not a grid of two dimensions.
    key: str | None = "quantization_config"  # None: the config is hf_quant_config.json.
    unused: dict = field(default_factory=dict)  # Further scalars: their names by module pattern.


def _expand(scales, shared_by, shape):
    if shared_by == "block":
        scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return scales[: shape[0], : shape[1]].float()


def _choose_scales(weight, form, generator):
    """They differ severalfold, so that the wrong one shows. Some are tiny or zero, as in Qwen3."""
    tile = {"tensor": weight.shape, "row": (1, weight.shape[1]), "block": (BLOCK, BLOCK)}
    largest = torch.max_pool2d(weight.abs()[None], tuple(tile[form.shared_by]), ceil_mode=True)[0]
    scales = largest / LARGEST["fp8"] * (1.5 + 4 * torch.rand(largest.shape, generator=generator))
    used = scales.to(form.dtype, copy=True)
    if scales.numel() > 8:
        scales[1, 0], scales[-1, -1] = 0, 1e-30
    return used, scales.to(form.dtype)


def write_like(source, folder, tensors):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text((source / "config.json").read_text())


def write_mxfp4(source, folder):
    """Writes gpt-oss to `folder` in MXFP4, and to `source` what transformers makes of that."""
    tensors = load_file(source / "model.safetensors")
    meant = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        blocks = tensors.pop(name).float().mT.unflatten(-1, (-1, 32))
        exponents = blocks.abs().amax(-1).clamp(min=2**-125).log2().floor() - 2
        distances = (blocks / exponents.exp2()[..., None])[..., None] - torch.tensor(FP4_VALUES)
        codes = distances.abs().argmin(-1)
        pair = [codes[..., ::2] + 16 * codes[..., 1::2], exponents + 127]
        pair = [part.byte().contiguous() for part in pair]
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = pair
        meant[name] = convert_moe_packed_tensors(*pair)
    write_like(source, folder, tensors)
    write_like(source, source, meant)
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    edit_config(folder, quantization_config=config, without=["dtype", "torch_dtype"])
    return folder


def write_float8(source, folder, form, modules=LAYER_MATRICES):
    """Writes the model in `source` to `folder` in FP8, and returns the weights that it means."""
    tensors = load_file(source / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    meant = {}
    for name in sorted(tensors):
        module = name.removesuffix(".weight")
        if not re.search(modules, module):
            continue
        weight = tensors[name].float()
        used, scales = _choose_scales(weight, form, generator)
        tensors[name] = (weight / _expand(used, form.shared_by, weight.shape)).to(FP8)
        shape = scales.shape if form.shape is None else form.shape
        tensors[f"{module}.{form.name}"] = scales.reshape(shape)
        meant[module] = tensors[name].float() * _expand(scales, form.shared_by, weight.shape)
        for pattern, extra in form.unused.items():
            if re.search(pattern, module):
                tensors[re.sub(pattern, extra, module)] = torch.tensor(1e-3)
    write_like(source, folder, tensors)
    if form.key:
        edit_config(folder, **{form.key: form.config})
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps(form.config))
    return meant


def rounded(values, kind, run=None, scale_dtype=torch.float32):
    """`values` as they come back from 8 bits, with a scale for each `run` of a row or all of it."""
    parts = []
    for part in values.float().split(run or values.shape[-1], -1):
        scale = part.abs().amax(-1, keepdim=True).clamp(min=2**-40) * (1 / LARGEST[kind])
        if scale_dtype == torch.float16:
            scale = scale.clamp(min=2**-24).half().float()
        codes = (part * (1 / scale)).clamp(-LARGEST[kind], LARGEST[kind])
        parts.append((codes.to(FP8).float() if kind == "fp8" else codes.round()) * scale)
    return torch.cat(parts, -1)


class _Float8Cache(transformers.DynamicCache):
    def update(self, keys, values, *rest, **named):
        pair = (rounded(it, "fp8", scale_dtype=torch.float16).to(it.dtype) for it in (keys, values))
        return super().update(*pair, *rest, **named)


@dataclass(frozen=True)
class Scheme:
    """What the engine is to compute: see src/backend/quantization.h."""

    kind: str = "fp8"
    modules: str = LAYER_MATRICES  # Those whose weights and inputs are in 8 bits.
    stored: dict | None = None  # From write_float8. Without it, the weights are converted.
    by_blocks: bool = False
    float8_cache: bool = False
    rounds_inputs: bool = True

    def input_run(self, module):
        if self.kind == "int8":
            return 64
        return None if re.search(AFTER_A_NORM, module) and not self.by_blocks else BLOCK


class _SeparateExperts(torch.nn.ModuleList):
    """transformers' fused experts as the modules that a checkpoint names, which can take hooks."""

    def __init__(self, fused):
        super().__init__()
        self._activate = fused._apply_gate
        self._interleaved = hasattr(fused, "down_proj_bias")  # As in gpt-oss.
        for index, gate_up in enumerate(fused.gate_up_proj):
            down = fused.down_proj[index]
            if self._interleaved:
                bias = fused.gate_up_proj_bias[index]
                parts = [(gate_up.T[i::2], bias[i::2]) for i in (0, 1)]
                parts.append((down.T, fused.down_proj_bias[index]))
            else:
                parts = [(weight, None) for weight in (*gate_up.chunk(2), down)]
            names, linears = ("gate_proj", "up_proj", "down_proj"), starmap(self._linear, parts)
            self.append(torch.nn.ModuleDict(zip(names, linears, strict=True)))

    @staticmethod
    def _linear(weight, bias):
        linear = torch.nn.Linear(*weight.mT.shape, bias=False, device="meta")
        linear.weight = torch.nn.Parameter(weight.clone())
        linear.bias = None if bias is None else torch.nn.Parameter(bias.clone())
        return linear

    def forward(self, inputs, chosen, weights):
        total = torch.zeros_like(inputs)
        for index, expert in enumerate(self):
            rows, choices = torch.where(chosen == index)
            pair = expert.gate_proj(inputs[rows]), expert.up_proj(inputs[rows])
            gate_up = torch.stack(pair, -1 if self._interleaved else -2).flatten(-2)
            outputs = expert.down_proj(self._activate(gate_up))
            total.index_add_(0, rows, (outputs * weights[rows, choices, None]).to(total.dtype))
        return total


class QuantizedReference(Reference):
    """A quantized product is taken in FP32, and only its result is rounded to `dtype`."""

    @torch.no_grad()
    def __init__(self, folder, dtype, device, scheme):
        super().__init__(folder, dtype, device)
        self._scheme = scheme
        own_dtype = getattr(torch, dtype)
        originals = load_file(folder / "model.safetensors")
        for block in [it for it in self._model.modules() if hasattr(it, "experts")]:
            block.experts = _SeparateExperts(block.experts)
        for name, module in self._model.named_modules():
            if name in (scheme.stored or {}):
                weight = scheme.stored[name]
            elif re.search(scheme.modules, name):
                weight = rounded(originals.get(f"{name}.weight", module.weight), scheme.kind)
            else:
                continue
            if scheme.rounds_inputs and re.search(scheme.modules, name):
                self._round_inputs(module.float(), scheme.input_run(name), own_dtype)
            module.weight.copy_(weight)

    def _round_inputs(self, module, run, dtype):
        module.register_forward_pre_hook(lambda _, x: rounded(x[0], self._scheme.kind, run))
        module.register_forward_hook(lambda _, __, y: y.to(dtype))

    def _logits(self, ids):
        if not self._scheme.float8_cache:
            return super()._logits(ids)
        return self._model(ids, past_key_values=_Float8Cache()).logits
