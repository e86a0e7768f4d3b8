"""The real models of the tests. Run as a script, it fetches them ahead of time."""

from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def fetch(model_id):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model_id, allow_patterns=MODEL_FILES))


if __name__ == "__main__":
    fetch(SMOLLM)
    fetch(GPT2)
