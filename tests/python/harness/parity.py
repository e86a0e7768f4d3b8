"""Our logprobs beside those of a reference.

We sample a continuation, and the reference scores the same tokens, so one near tie cannot send the
two down different paths. Prompt and generated tokens take different kernels and are judged apart.
"""

import functools
import random

import torch

from .checkpoints import TINY
from .reference import Reference
from .server import Server

FLOAT32_TOLERANCE = 1e-3
MAX_RATIO = 1.5  # Of our mean error to that of transformers in the same dtype.
NEW_TOKENS = 64
PROMPT_LENGTHS = [3, 70, 330]  # The last is past every tiny window and original RoPE length.
TINY_FLAGS = ["--max-num-seqs", 4, "--max-num-batched-tokens", 192, "--kv-cache-tokens", 2048]


class Run:
    """Our logprobs for random prompts and their continuations, beside those of FP32."""

    def __init__(self, server, reference, vocabulary, lengths):
        """`reference` makes a Reference from a dtype, and any settings of its own."""
        draw = random.Random(0)
        prompts = [draw.choices(range(vocabulary), k=length) for length in lengths]
        with server:
            choices = server.complete(
                prompt=prompts,
                max_tokens=NEW_TOKENS,
                temperature=1,
                seed=1,
                ignore_eos=True,
                echo=True,
                logprobs=0,
                return_token_ids=True,
            )["choices"]
        self._reference = reference
        self._sequences, ours, generated = [], [], []
        for prompt, choice in zip(prompts, choices, strict=True):
            assert len(choice["token_ids"]) == NEW_TOKENS
            self._sequences.append(prompt + choice["token_ids"])
            ours += choice["logprobs"]["token_logprobs"][1:]
            generated += [False] * (len(prompt) - 1) + [True] * NEW_TOKENS
        self.generated = torch.tensor(generated)
        self.exact = self.reference_logprobs("float32")
        self.errors = (torch.tensor(ours) - self.exact).abs()

    def reference_logprobs(self, dtype, **settings):
        reference = self._reference(dtype, **settings)
        return torch.cat([reference.logprobs(tokens) for tokens in self._sequences])


def run_tiny(warploom, folder, device, dtype, reference=None):
    """The reference reads `folder` too, unless one is given as for Run."""
    server = Server(warploom, folder, "--device", device, "--dtype", dtype, *TINY_FLAGS)
    reference = reference or functools.partial(Reference, folder, device=device)
    return Run(server, reference, TINY["vocab_size"], PROMPT_LENGTHS)


def check_float32(run, report):
    error = run.errors.max().item()
    report(max_error=error)
    assert error <= FLOAT32_TOLERANCE


def check_half(run, dtype, report):
    theirs = (run.reference_logprobs(dtype) - run.exact).abs()
    figures = {}
    for part, rows in {"prompt": ~run.generated, "generated": run.generated}.items():
        error = run.errors[rows].mean().item()
        figures |= {f"{part}_error": error, f"{part}_ratio": error / theirs[rows].mean().item()}
    report(**figures)
    assert figures["prompt_ratio"] <= MAX_RATIO
    assert figures["generated_ratio"] <= MAX_RATIO
