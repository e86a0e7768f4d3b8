"""The Linux bundles on processors that qemu emulates. An instruction that one lacks is fatal."""

import functools
import subprocess

import pytest
from harness.checkpoints import TINY, heads, write_tiny
from harness.parity import TINY_FLAGS, Run, check_float32, check_half
from harness.reference import Reference
from harness.server import Server

# Armv8.0; with dot products; with BF16 too. Then x86 without AVX, and with AVX but not AVX2.
PROCESSORS = ["cortex-a53", "neoverse-n1", "max", "Nehalem", "SandyBridge"]


@pytest.fixture(params=PROCESSORS)
def program(request):
    if request.param.islower():
        bundle = request.getfixturevalue("arm64")
        return bundle.under(*bundle.launcher, "-cpu", request.param)
    return request.getfixturevalue("linux").under("qemu-x86_64", "-cpu", request.param)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("llama"), "llama", **heads(2, 1, 64))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tiny_model_matches_transformers(program, llama, dtype, report):
    server = Server(program, llama, "--device", "cpu", "--dtype", dtype, *TINY_FLAGS)
    run = Run(server, functools.partial(Reference, llama), TINY["vocab_size"], [3, 70])
    if dtype == "float32":
        check_float32(run, report)
    else:
        check_half(run, dtype, report)


@pytest.mark.parametrize("flags", [["--dtype=float16"], ["--quantization=int8"]], ids=str)
def test_other_number_formats_answer(program, letters, flags):
    command = [program, "run", letters, "Hello", "--temperature=0", "--max-tokens=16", *flags]
    reply = subprocess.check_output(command, text=True, timeout=300).strip()
    assert (len(reply), reply.isalpha()) == (16, True)


def test_nehalem_downloads_smollm_and_answers(linux, tmp_path):
    """The download takes the TLS and the hashes through their own choice of instructions."""
    program = linux.under("env", f"HF_HUB_CACHE={tmp_path}", "qemu-x86_64", "-cpu", "Nehalem")
    question = ["What is the capital of France?", "--temperature=0", "--max-tokens=8"]
    command = [program, "run", "HuggingFaceTB/SmolLM2-135M-Instruct", *question]
    assert "Paris" in subprocess.check_output(command, text=True, timeout=1200)
