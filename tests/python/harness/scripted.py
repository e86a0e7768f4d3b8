"""Real checkpoints whose replies are known beforehand."""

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


def write_timetabled(folder, replies, vocabulary, end_token):
    """Answers a prompt of n tokens with the ids `replies[n]`, which may repeat.

    It is a GPT-2 whose layer adds nothing, so a position alone decides the next token. Where no
    reply lies, all tokens are equally likely.
    """
    positions = 1024
    ids = sorted({token for reply in replies.values() for token in reply})
    axes = np.eye(WIDTH)
    head = np.zeros((vocabulary, WIDTH))
    head[ids] = 10 * axes[: len(ids)]
    places = np.zeros((positions, WIDTH))
    for length, reply in replies.items():
        places[length - 1 :][: len(reply)] = axes[[ids.index(token) for token in reply]]
    tensors = {"wte.weight": np.zeros_like(head), "wpe.weight": places, "lm_head.weight": head}
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        tensors |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
        outputs = 3 * WIDTH if name == "attn.c_attn" else WIDTH
        tensors[f"h.0.{name}.weight"] = np.zeros((WIDTH, outputs))
        tensors[f"h.0.{name}.bias"] = np.zeros(outputs)
    tensors = {name: value.astype(np.float32) for name, value in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return write_config(
        folder,
        model_type="gpt2",
        architectures=["GPT2LMHeadModel"],
        vocab_size=vocabulary,
        max_position_embeddings=positions,
        n_inner=WIDTH,
        tie_word_embeddings=False,
        eos_token_id=end_token,
        torch_dtype="float32",
    )
