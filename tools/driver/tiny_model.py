"""A Llama with random weights, and a tokenizer of any size, for work without a network."""

import itertools
import json
import random
import string
import struct
from pathlib import Path

_WIDTH = 64
_END = "<end>"


def _byte_pieces() -> list[str]:
    """A byte-level tokenizer spells each byte as a printable character."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in printable]
    return [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]


def _bpe(pieces: list[str], merges: list[list[str]]) -> dict[str, object]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    return {"pre_tokenizer": byte_level, "decoder": byte_level, "model": model}


def tokenizer(size: int) -> dict[str, object]:
    """Bytes, then runs of letters with up to two merges each, as loading costs by the merge."""
    pieces = _byte_pieces()
    runs = (
        "".join(letters)
        for length in itertools.count(2)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    pieces += itertools.islice(runs, size - len(pieces))
    merges = [[piece[:cut], piece[cut:]] for piece in pieces for cut in (1, 2) if piece[cut:]]
    return _bpe(pieces, merges)


def _weights(pieces: list[str]) -> bytes:
    generator = random.Random(0)

    def noise(rows: int) -> list[float]:
        return [generator.gauss(0, 0.2) for _ in range(rows * _WIDTH)]

    # Only letters can be the likeliest token, so a greedy reply's text spells out its tokens.
    head = [noise(1) if piece in string.ascii_letters else [0.0] * _WIDTH for piece in pieces]
    tensors = {
        "model.embed_tokens": noise(len(pieces)),
        "lm_head": [value for row in head for value in row],
        "model.norm": [1.0] * _WIDTH,
    }
    for name in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"model.layers.0.{name}"] = [1.0] * _WIDTH
    for block, names in {"self_attn": ["q", "k", "v", "o"], "mlp": ["gate", "up", "down"]}.items():
        tensors |= {f"model.layers.0.{block}.{name}_proj": noise(_WIDTH) for name in names}

    header, data = {}, b""
    for name, values in tensors.items():
        shape = [_WIDTH] if name.endswith("norm") else [len(values) // _WIDTH, _WIDTH]
        offsets = [len(data), len(data) + 4 * len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += struct.pack(f"<{len(values)}f", *values)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + data


def write(folder: Path) -> Path:
    """Its chat template passes a message on as it is, so a chat and a completion agree."""
    pieces = [*_byte_pieces(), _END]
    files = {
        "config.json": {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": len(pieces),
            "hidden_size": _WIDTH,
            "intermediate_size": _WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "max_position_embeddings": 512,
            "eos_token_id": pieces.index(_END),
            "torch_dtype": "bfloat16",
        },
        "tokenizer.json": _bpe(pieces, []),
        "tokenizer_config.json": {
            "eos_token": _END,
            "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "model.safetensors").write_bytes(_weights(pieces))
    return folder
