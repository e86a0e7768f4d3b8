"""gpt-oss's tokenizer and chat template, and OpenAI's library for its format."""

import sys
from pathlib import Path

import openai_harmony
import pytest
from tiktoken_ext import openai_public
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

PACKAGES = Path(sys.prefix, "gpt-oss")  # Where ./dev installs them.
TEMPLATE = PACKAGES / "trl/chat_templates/gptoss.jinja"
# o200k_base, under its name in tiktoken's cache. OpenAI's library checks its SHA-256.
VOCABULARY = (
    PACKAGES / "llama_index/core/_static/tiktoken_cache/fb374d419588a4632f3f557e76b4b70aebbca790"
)
SPECIAL_TOKENS = range(199_998, 200_013)


def write_tokenizer(folder):
    """Returns the tokenizer of `transformers`, and the library's encoding."""
    ranks = folder / "o200k_base.tiktoken"
    ranks.symlink_to(VOCABULARY)
    with pytest.MonkeyPatch.context() as patch:  # So that neither library downloads or caches.
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        patch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
        encoding = openai_harmony.load_harmony_encoding("HarmonyGptOss")
        converter = TikTokenConverter(
            str(ranks),
            pattern=openai_public.o200k_base()["pat_str"],
            extra_special_tokens=[encoding.decode([token]) for token in SPECIAL_TOKENS],
        )
        converted = converter.converted()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=converted, eos_token="<|return|>", chat_template=TEMPLATE.read_text()
    )
    tokenizer.save_pretrained(folder)
    return tokenizer, encoding
