"""Random checkpoints, written by transformers so that names and layouts are the published ones."""

import json

import torch
import transformers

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


def heads(query, kv, size):
    return {"num_attention_heads": query, "num_key_value_heads": kv, "head_dim": size}


def write_tiny(
    folder,
    family,
    *,
    stored="bfloat16",
    sharded=False,
    old_config=False,
    outlier_channels=(),
    device="cpu",
    **settings,
):
    """Writes a model without a tokenizer and returns `folder`. `settings` go into its config.

    `outlier_channels` of the residual stream are far larger than the rest, as in trained models.
    `device` is where the weights are drawn.
    """
    sizes = TINY | (TINY_GPT2 if family == "gpt2" else TINY_LLAMA)
    settings = sizes | {"bos_token_id": 1, "eos_token_id": 2} | settings
    if family == "gpt2":  # Published configs use GPT-2's own names.
        names = transformers.GPT2Config.attribute_map
        settings = {names.get(key, key): value for key, value in settings.items()}
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, stored))
    _randomize(model, list(outlier_channels))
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
    transposed = model.config.model_type == "gpt2"
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator, device=model.device)
        if parameter.dim() == 1:
            values = 0.2 * values + name.endswith("weight")
        else:
            values *= 1.5 / parameter.shape[0 if transposed and ".h." in name else 1] ** 0.5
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
    if rope := config.get("rope_parameters"):
        changes["rope_theta"] = rope.pop("rope_theta")
        rope["type"] = rope.pop("rope_type")
        changes["rope_scaling"] = None if rope["type"] == "default" else rope
        if config.get("head_dim") == config["hidden_size"] // config["num_attention_heads"]:
            without.append("head_dim")
    edit_config(folder, without=without, **changes)
