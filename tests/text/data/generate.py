"""Writes the tests' small tokenizers and their templates' expected text.

`tokenizers` and `transformers` are the oracle: nothing here comes from Warploom.
"""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent
WORDS = ["Hello", "world", "stop", "st", "op", "é", "ab"]
MARKERS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"],
    *["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"],
    *["<|end|>", "<|call|>", "<|return|>"],
    *["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    *(
        f"<｜tool▁{name}｜>"
        for name in ["calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"]
    ),
    *["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
    *["<|tool_call|>", "<|/tool_call|>"],
]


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


def markers():
    tokenizer = byte_level()
    tokenizer.add_special_tokens(MARKERS)
    return tokenizer


def conversation(name):
    """The chat of chat_dialect_test.cpp, as a user of the template `name` has to spell it."""
    calls = [
        {"id": id_, "type": "function", "function": {"name": tool, "arguments": arguments}}
        for id_, tool, arguments in [
            ("aaaaaaaa1", "weather", {"city": "Zürich", "days": 2}),
            ("bbbbbbbb2", "now", {}),
        ]
    ]
    turn = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    results = [
        {"role": "tool", "content": content, "tool_call_id": call["id"]}
        for call, content in zip(calls, ["Rain", "Noon"], strict=True)
    ]
    middle = [turn, *results]
    if name.startswith("deepseek"):
        for call in calls:
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    if name == "deepseek_v3":
        turn["content"] = None
    if name == "mistral":
        turn["content"] = [{"type": "thinking", "thinking": "Hm."}]
    if name == "llama":
        first, second = (turn | {"tool_calls": [call]} for call in calls)
        middle = [first, results[0], second, results[1]]
    if name == "phi":
        listed = json.dumps([call["function"] for call in calls], ensure_ascii=False)
        turn["content"] = f"<|tool_call|>{listed}<|/tool_call|>"
    if name == "plain":
        middle = []
    return [
        {"role": "developer" if name == "qwen_xml" else "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        *middle,
        {"role": "assistant", "content": "It rains "},
    ]


for make in [byte_level, sentencepiece, markers]:
    name, tokenizer = make.__name__, make()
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

schema = {"type": "object", "properties": {"city": {"type": "string"}}}
tools = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Forecast", "parameters": schema},
    },
    {"type": "function", "function": {"name": "now", "parameters": {}}},
]
for path in (HERE / "chat").glob("*.jinja"):
    if path.stem == "harmony":  # test_server_harmony.py compares the published template.
        continue
    rendered = [
        oracle.apply_chat_template(
            conversation(path.stem),
            tools=tools,
            chat_template=path.read_text(),
            tokenize=False,
            **{ending: True},
        )
        for ending in ["add_generation_prompt", "continue_final_message"]
    ]
    path.with_suffix(".txt").write_text("\n=====\n".join(rendered) + "|\n")
