"""Integer weights agree with transformers on their dequantized values.

The yardstick is the error of transformers in the same dtype, with inputs rounded as ours are.
"""

import functools
from dataclasses import dataclass, replace

import pytest
from harness.checkpoints import TINY, write_tiny
from harness.gpu import half_on
from harness.integers import Packing, write_integers
from harness.parity import PROMPT_LENGTHS, TINY_FLAGS, Run, check_half
from harness.quantized import LAYER_MATRICES, QuantizedReference, Scheme
from harness.ranks import layout
from harness.server import Server
from harness.updates import SMALL, admin, served, write_other

DENSE = {"hidden_size": 256, "intermediate_size": 384}
MODELS = {
    "llama": DENSE,
    "qwen2": {"hidden_size": 192, "intermediate_size": 328},  # Groups are left incomplete.
    "phi3": DENSE | {"pad_token_id": 0},
    "qwen3_moe": {
        "hidden_size": 256,
        "moe_intermediate_size": 256,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "decisive": True,
    },
}
NO_MODULE = r"(?!)"
WITH_HEAD = r"(_proj|lm_head)$"
UPDATE = "/update_weights_from_disk"
AWQ = Packing("awq")
DESC_ACT = Packing("gptq", desc_act=True)
W8A8 = Packing("w8a8", -1, symmetric=True)


@dataclass(frozen=True)
class IntegerInputs(Scheme):
    run: int | None = 64

    def input_run(self, _):
        return self.run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return functools.cache(
        lambda family: write_tiny(tmp_path_factory.mktemp(family), family, **MODELS[family])
    )


@pytest.fixture
def check(warploom, original, tmp_path, report):
    def run(device, family, packing, modules=LAYER_MATRICES, ranks=None, dtype="bfloat16"):
        source, dtype = original(family), half_on(device, dtype)
        meant = write_integers(source, tmp_path, packing, modules)
        exact = IntegerInputs("int8", NO_MODULE, meant, run=64 if device == "cpu" else None)
        rounds = device == "cpu" or packing.bits == 8

        def reference(dtype):
            scheme = replace(exact, modules=modules) if rounds and dtype != "float32" else exact
            return QuantizedReference(source, dtype, device, scheme)

        flags = ["--device", device, "--dtype", dtype, *TINY_FLAGS]
        server = Server(warploom, tmp_path, *flags, *(layout(ranks, device)[1] if ranks else []))
        check_half(Run(server, reference, TINY["vocab_size"], PROMPT_LENGTHS), dtype, report)
        assert f"int{packing.bits} weights) on " in server.log

    return run


CASES = {
    "awq": ("llama", AWQ, {"dtype": "float16"}),
    "awq-fused-on-ranks": ("phi3", Packing("awq", 64, side_file=True), {"ranks": "tp2"}),
    "gptq-desc_act-biases": ("qwen2", DESC_ACT, {}),
    "gptq-desc_act-on-ranks": ("llama", DESC_ACT, {"ranks": "tp2"}),
    "gptq_v2-head": ("llama", Packing("gptq_v2", -1, side_file=True), {"modules": WITH_HEAD}),
    "w4a16-actorder-ignored-keys": (
        "llama",
        Packing("w4a16", 32, desc_act=True),
        {"modules": "(?<!k)_proj$"},
    ),
    "w8a8-head-on-ranks": ("llama", W8A8, {"modules": WITH_HEAD, "ranks": "tp2"}),
    "experts-awq": ("qwen3_moe", AWQ, {}),
    "experts-desc_act-on-ranks": ("qwen3_moe", DESC_ACT, {"ranks": "tp2"}),
    "experts-w8a8": ("qwen3_moe", W8A8, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_format(check, device, case):
    family, packing, settings = CASES[case]
    check(device, family, packing, **settings)


@pytest.mark.parametrize(
    "packing",
    [Packing("w4a16", symmetric=True), Packing("w4a16", 32), W8A8],
    ids=["w4a16", "w4a16-asymmetric", "w8a8"],
)
def test_what_compressed_tensors_writes(check, packing):
    check("cpu", "llama", replace(packing, by_library=True))


def test_updates_take_the_held_form(warploom, device, original, tmp_path):
    flags = ["--device", device, *SMALL, "--enable-admin"]
    old = original("llama")
    new = write_other(old, tmp_path / "new")
    with Server(warploom, new, *flags, "--quantization", "int4") as server:
        expected = served(server)
    with Server(warploom, old, *flags, "--quantization", "int4") as server:
        assert served(server) != expected
        admin(server, UPDATE, model_path=str(new))
        assert served(server) == expected

    first, second, wider = (tmp_path / name for name in ("first", "second", "wider"))
    write_integers(old, first, replace(DESC_ACT, group=64))
    write_integers(new, second, replace(DESC_ACT, group=64), seed=1)
    write_integers(new, wider, replace(DESC_ACT, group=32))
    with Server(warploom, second, *flags) as server:
        expected = served(server)
    with Server(warploom, first, *flags) as server:
        admin(server, UPDATE, model_path=str(second))
        assert "give it packed" in str(admin(server, UPDATE, 400, model_path=str(new)))
        assert "groups of 32" in str(admin(server, UPDATE, 400, model_path=str(wider)))
        assert served(server) == expected
