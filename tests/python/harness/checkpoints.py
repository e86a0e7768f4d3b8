"""Random checkpoints, written by transformers so that names and layouts are the published ones."""

import copy
import json

import torch
import transformers

from .routing import make_decisive


def heads(query, kv, size):
    return {"num_attention_heads": query, "num_key_value_heads": kv, "head_dim": size}


# Sizes that every back end runs. The vocabulary is a multiple of no tile.
TINY = {"vocab_size": 1003, "num_hidden_layers": 2, "max_position_embeddings": 512}
TINY_GPT2 = {"hidden_size": 128, "num_attention_heads": 2}
TINY_LLAMA = {
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
OUTLIER_GAIN = 30
# So that sinks take a share of the attention, and some activations reach their limit.
GPT_OSS_GAINS = {"sinks": 15, "gate_up_proj": 3, "down_proj": 0.1}
# The settings of a multimodal model around its text model, by its type.
_VISION = {"hidden_size": 16, "intermediate_size": 16}
_TOWER = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 16}
WRAPPERS = {
    "gemma3": {"vision_config": _TOWER | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": _TOWER | heads(1, 1, 16) | {"position_embedding_size": 8}},
    "gemma4_unified": {
        "vision_config": {"mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}
    },
    "mistral3": {"vision_config": _TOWER | {"head_dim": 16}, "tie_word_embeddings": False},
    "qwen3_5": {"vision_config": _QWEN_TOWER | {"num_position_embeddings": 4}},
    "qwen3_5_moe": {"vision_config": _QWEN_TOWER | {"num_position_embeddings": 4}},
}


def rope(kind, theta, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def latent_heads(count, rank=512, rotary=64, plain=128, value=128):
    """By default, of the one shape that the GPU runs."""
    sizes = {"kv_lora_rank": rank, "qk_nope_head_dim": plain, "v_head_dim": value}
    return heads(count, count, rotary) | sizes | {"qk_rope_head_dim": rotary}


def write_tiny(
    folder,
    family,
    *,
    stored="bfloat16",
    sharded=False,
    old_config=False,
    outlier_channels=(),
    decisive=False,
    device="cpu",
    **settings,
):
    """Writes a model without a tokenizer and returns `folder`. `settings` go into its config.

    `outlier_channels` of the residual stream are far larger than the rest, as in trained models.
    `decisive` routers have no near ties: see routing.py.
    `device` is where the weights are drawn.
    """
    sizes = TINY | (TINY_GPT2 if family == "gpt2" else TINY_LLAMA)
    settings = sizes | {"bos_token_id": 1, "eos_token_id": 2} | settings
    if family == "gpt2":  # Published configs use GPT-2's own names.
        names = transformers.GPT2Config.attribute_map
        settings = {names.get(key, key): value for key, value in settings.items()}
    kind = transformers.AutoModelForCausalLM
    if family in WRAPPERS:
        kind = transformers.AutoModelForImageTextToText
        settings = {"text_config": settings, **copy.deepcopy(WRAPPERS[family])}
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.device(device):
        model = kind.from_config(config, dtype=getattr(torch, stored))
    _randomize(model, list(outlier_channels))
    if decisive:
        make_decisive(model)
    model.save_pretrained(folder, **({"max_shard_size": "200KB"} if sharded else {}))
    if old_config:
        _respell_config(folder)
    return folder


def edit_config(folder, *, without=(), **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: config[key] for key in config if key not in without}))


@torch.no_grad()
def _randomize(model, outlier_channels):
    """Gives every parameter a visible effect: constant norms and zero biases hide mistakes."""
    generator = torch.Generator(model.device).manual_seed(0)
    family = model.config.model_type
    learned = ("correction_bias", "layer_scalar")
    buffers = [pair for pair in model.named_buffers() if pair[0].endswith(learned)]
    adds_one = family.startswith(("gemma2", "gemma3", "qwen3_next", "qwen3_5"))
    for name, parameter in [*model.named_parameters(), *buffers]:
        values = torch.randn(parameter.shape, generator=generator, device=model.device)
        if name.endswith("A_log"):
            values = 1.5 * values - 3  # Some heads remember for hundreds of tokens.
        elif parameter.dim() == 1 or name.endswith("bias"):
            lacks_one = adds_one and "linear_attn" not in name
            values = 0.2 * values + (name.endswith(("weight", "scale", "scalar")) and not lacks_one)
        else:
            transposed = ".h." in name or (family == "gpt_oss" and ".experts." in name)
            values *= 1.5 / max(parameter.shape[-2 if transposed else -1], 1) ** 0.5
        if family == "gpt_oss":
            values *= GPT_OSS_GAINS.get(name.rpartition(".")[2], 1)
        if family.startswith("gemma4") and name.endswith("q_norm.weight"):
            values *= 2 / len(values) ** 0.5  # It stands in for the scale of the scores.
        if name.endswith("embed_tokens.weight"):
            values[:, outlier_channels] *= OUTLIER_GAIN
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            values[outlier_channels] *= OUTLIER_GAIN
        parameter.copy_(values)


def _respell_config(folder):
    """Rewrites config.json as transformers 4 wrote it."""
    config = json.loads((folder / "config.json").read_text())
    changes = {"torch_dtype": config["dtype"]}
    without = ["dtype", "rope_parameters", "layer_types"]
    rope = config.get("rope_parameters")
    if rope and "sliding_attention" in rope:
        changes["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        changes["sliding_window_pattern"] = config["layer_types"].index("full_attention") + 1
        rope = rope["full_attention"]
    if rope:
        if "partial_rotary_factor" in rope:
            changes["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        changes["rope_theta"] = rope.pop("rope_theta")
        changes["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        if "rope_local_base_freq" not in changes:  # Gemma 3 is younger than this spelling.
            rope["type"] = rope.pop("rope_type")
        if config.get("head_dim") == config["hidden_size"] // config["num_attention_heads"]:
            without.append("head_dim")
    if config["model_type"] == "qwen3_moe":
        changes["num_experts"] = config["num_local_experts"]
        without.append("num_local_experts")
    edit_config(folder, without=without, **changes)
