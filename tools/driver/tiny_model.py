"""A Llama with random weights, and a tokenizer of any size, for work without a network."""

import itertools
import json
import random
import string
import struct
from dataclasses import dataclass
from pathlib import Path

_HEAD_WIDTH = 64
_END = "<end>"
_Tensor = tuple[list[int], list[float]]  # Its shape and its values.


@dataclass(frozen=True)
class Shape:
    width: int = _HEAD_WIDTH
    layers: int = 1
    context: int = 512


_SMALLEST = Shape()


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


def _noise(generator: random.Random, rows: int, cols: int) -> _Tensor:
    spread = 1.6 / cols**0.5
    return [rows, cols], [generator.gauss(0, spread) for _ in range(rows * cols)]


def _projections(shape: Shape) -> list[str]:
    blocks = {"self_attn": ["q", "k", "v", "o"], "mlp": ["gate", "up", "down"]}
    return [
        f"model.layers.{layer}.{block}.{name}_proj"
        for layer in range(shape.layers)
        for block, names in blocks.items()
        for name in names
    ]


def _safetensors(tensors: dict[str, _Tensor]) -> bytes:
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        offsets = [len(data), len(data) + 4 * len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += struct.pack(f"<{len(values)}f", *values)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + data


def _weights(pieces: list[str], shape: Shape, seed: int) -> bytes:
    generator, width = random.Random(seed), shape.width
    # Only letters can be the likeliest token, so a greedy reply's text spells out its tokens.
    head = [
        _noise(generator, 1, width)[1] if piece in string.ascii_letters else [0.0] * width
        for piece in pieces
    ]
    ones = [width], [1.0] * width
    tensors = {
        "model.embed_tokens": _noise(generator, len(pieces), width),
        "lm_head": ([len(pieces), width], [value for row in head for value in row]),
        "model.norm": ones,
    }
    for layer in range(shape.layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}"] = ones
    tensors |= {name: _noise(generator, width, width) for name in _projections(shape)}
    return _safetensors(tensors)


def write_adapter(folder: Path, shape: Shape, seed: int) -> Path:
    """A LoRA adapter on every projection, as PEFT saves one."""
    generator, rank, tensors = random.Random(seed), 8, {}
    for name in _projections(shape):
        tensors[f"base_model.model.{name}.lora_A"] = _noise(generator, rank, shape.width)
        tensors[f"base_model.model.{name}.lora_B"] = _noise(generator, shape.width, rank)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(_safetensors(tensors))
    return folder


def write(folder: Path, shape: Shape = _SMALLEST, seed: int = 0) -> Path:
    """Its chat template passes a message on as it is, so a chat and a completion agree."""
    pieces = [*_byte_pieces(), _END]
    files = {
        "config.json": {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": len(pieces),
            "hidden_size": shape.width,
            "intermediate_size": shape.width,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.width // _HEAD_WIDTH,
            "max_position_embeddings": shape.context,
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
    (folder / "model.safetensors").write_bytes(_weights(pieces, shape, seed))
    return folder
