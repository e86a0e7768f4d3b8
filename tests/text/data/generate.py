"""Writes the tests' two small tokenizers and their templates' expected text.

`tokenizers` and `transformers` are the oracle: nothing here comes from Warploom.
"""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent
WORDS = ["Hello", "world", "stop", "st", "op", "é", "ab"]


def byte_level():
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = [*WORDS, *(" " + word for word in WORDS)]
    pieces = sorted(spell.alphabet()) + [spell.pre_tokenize_str(text)[0][0] for text in texts]
    pieces.append(spell.pre_tokenize_str("é😀")[0][0][1:4])  # The end of one, the start of another.
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", *WORDS, *("▁" + w for w in WORDS)]
    tokenizer = Tokenizer(
        models.Unigram([(p, -1.0) for p in [*pieces, "<unk>"]], len(pieces), True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


for name, tokenizer in [("byte_level", byte_level()), ("sentencepiece", sentencepiece())]:
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(["<a tag>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(HERE / name / "tokenizer.json"), pretty=False)

oracle = PreTrainedTokenizerFast(tokenizer_object=byte_level(), bos_token="<s>", eos_token="</s>")
path = HERE / "templates.json"
cases = json.loads(path.read_text())
variables = dict(cases["variables"])
messages = variables.pop("messages")
for case in cases["cases"]:
    case["text"] = oracle.apply_chat_template(
        messages,
        chat_template=case["template"],
        tokenize=False,
        add_generation_prompt=True,
        **variables,
    )
path.write_text(json.dumps(cases, indent=2, ensure_ascii=False) + "\n")
