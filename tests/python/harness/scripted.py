"""A real checkpoint that gives the same reply to every prompt."""

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer

from .tiny import CONFIG, write_config

WIDTH = CONFIG["hidden_size"]


def write_scripted(folder, source, script, end_token):
    """Each string of `script`, all different, becomes a token of the tokenizer in `source`.

    The layers add nothing, so a token alone decides the next: any other leads to the script's
    first, and its last to `end_token`.
    """
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in script])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").symlink_to(source / "tokenizer_config.json")
    ids = [tokenizer.token_to_id(text) for text in script]
    vocabulary = tokenizer.get_vocab_size()

    axes = np.eye(WIDTH)[: len(script) + 1]
    embeddings = np.tile(axes[0], (vocabulary, 1))
    embeddings[ids] = axes[1:]
    head = np.zeros_like(embeddings)
    head[[*ids, end_token]] = 10 * axes
    weights = {"model.embed_tokens": embeddings, "lm_head": head, "model.norm": np.ones(WIDTH)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        weights[f"model.layers.0.{name}"] = np.ones(WIDTH)
    for part, names in ("self_attn", "qkvo"), ("mlp", ("gate", "up", "down")):
        for name in names:
            weights[f"model.layers.0.{part}.{name}_proj"] = np.zeros((WIDTH, WIDTH))
    tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    return write_config(
        folder, vocab_size=vocabulary, intermediate_size=WIDTH, torch_dtype="float32"
    )
