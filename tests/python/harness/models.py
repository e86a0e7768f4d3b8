"""The real models of the tests. Run as a script, it fetches them ahead of time."""

from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
_COMMON = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]
MODEL_FILES = {SMOLLM: [*_COMMON, "special_tokens_map.json"], GPT2: _COMMON}


def fetch(model_id):
    """File by file, as some mirrors do not list a commit's files."""
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(model_id, name) for name in MODEL_FILES[model_id]]
    return Path(paths[0]).parent


if __name__ == "__main__":
    fetch(SMOLLM)
    fetch(GPT2)
