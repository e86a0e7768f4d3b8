"""Pairs of checkpoints that differ only in their weights, and replies to compare bit for bit."""

import random
import shutil

import torch
from safetensors.torch import load_file, save_file

from .checkpoints import TINY

_draw = random.Random(0)
PROMPTS = [_draw.choices(range(TINY["vocab_size"]), k=length) for length in (150, 5, 70)]
SAMPLING = {"max_tokens": 12, "ignore_eos": True, "seed": 1, "logprobs": 2}
SMALL = ["--max-num-seqs", 4, "--max-num-batched-tokens", 192, "--kv-cache-tokens", 1024]


def tensors_in(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


def write_other(source, folder):
    """Copies a checkpoint, with the values of each tensor in reverse order."""
    shutil.copytree(source, folder)
    for path in folder.glob("*.safetensors"):
        tensors = load_file(path)
        for name, tensor in tensors.items():
            values = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
            tensors[name] = values.flatten().flip(0).reshape(tensor.shape).view(tensor.dtype)
        save_file(tensors, path, {"format": "pt"})
    return folder


def served(server, prompts=PROMPTS, **changes):
    answer = server.complete(prompt=prompts, return_token_ids=True, **SAMPLING | changes)
    return [(choice["token_ids"], choice["logprobs"]) for choice in answer["choices"]]


def admin(server, path, status=200, **body):
    response = server.post(path, body)
    assert response.status_code == status, response.text
    return response.json()


def refusal(server, status, **changes):
    response = server.post("/v1/completions", {"prompt": [1, 2], "max_tokens": 1} | changes)
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]
