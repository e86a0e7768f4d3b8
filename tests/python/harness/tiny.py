"""A model that is only a config.json, for --random-weights."""

import json

CONTEXT = 8192
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": CONTEXT,
    "torch_dtype": "bfloat16",
}


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder
