"""LoRA adapters that peft wrote, against peft."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import test_parity_experts as experts
import torch
import transformers
from harness import families
from harness.checkpoints import WRAPPERS, write_tiny
from harness.gpu import require_dtype
from harness.parity import FLOAT32_TOLERANCE, MAX_RATIO
from harness.ranks import layout
from harness.server import Server, StartError, wait_until
from harness.updates import PROMPTS, SMALL, admin, refusal, served, write_other

ANYWHERE = [*SMALL, "--enable-admin", "--served-model-name", "base"]
FLAGS = [*ANYWHERE, "--device", "cpu"]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
TEXT_MODULES = r".*language_model.*(_proj|_gate|_projection)"
CASES = {
    "llama-all": ("llama", {"target_modules": "all-linear"}, ""),
    "qwen2-some": ("qwen2", {"target_modules": ["k_proj", "up_proj"], "use_rslora": True}, ""),
    "qwen3-patterns": (
        "qwen3",
        {
            "target_modules": "all-linear",
            "rank_pattern": {"q_proj": 3, "layers.1.mlp.down_proj": 40},
            "alpha_pattern": {r"0\.self_attn\.[kv]_proj": 2},
        },
        "",
    ),
    "gpt2": ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}, ""),
    "deepseek": ("deepseek_v3-yarn-low-rank-queries", {"target_modules": LATENT}, ""),
    "tensor": ("llama", {"target_modules": "all-linear"}, "tp2"),
    "pipeline": ("llama", {"target_modules": "all-linear"}, "pp2"),
    "phi3-fused": ("phi3-mini-window-old", {}, "tp2"),
    "gemma4-multimodal": ("gemma4-multimodal-shared-keys", {"target_modules": TEXT_MODULES}, ""),
    "qwen3_5-multimodal": ("qwen3_5-multimodal", {}, "tp2"),
}


def write_adapter(base, folder, seed=0, **settings):
    """Returns peft's model."""
    torch.manual_seed(seed)
    is_wrapped = json.loads((base / "config.json").read_text())["model_type"] in WRAPPERS
    kind = (
        transformers.AutoModelForImageTextToText
        if is_wrapped
        else transformers.AutoModelForCausalLM
    )
    model = kind.from_pretrained(base, dtype=torch.float32, experts_implementation="eager")
    usual = {"r": 8, "lora_alpha": 4, "init_lora_weights": False, "target_modules": "all-linear"}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
    model.save_pretrained(folder)
    return model


def scores(server, name):
    answer = server.complete(model=name, prompt=PROMPTS[0], max_tokens=0, echo=True, logprobs=0)
    assert answer["model"] == name
    return torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"][1:])


def peft_scores(model):
    ids = torch.tensor(PROMPTS[0])
    with torch.no_grad():
        logits = model(ids[None].to(model.device)).logits[0].float().cpu()
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def prepare(warploom, folder, case, device, *flags):
    """Returns peft's model, and a server that has the adapter as "one"."""
    family, settings, ranks = CASES[case]
    if family in experts.CASES:
        base, _ = experts.write_case(folder, family)
    elif family in families.CASES:
        base = families.write_family(folder / "base", family)
    else:
        base = write_tiny(folder / "base", family)
    model = write_adapter(base, folder / "adapter", **settings)
    flags = [*ANYWHERE, "--device", device, *layout(ranks, device)[1], *flags]
    return model, Server(warploom, base, *flags, "--lora-modules", f"one={folder / 'adapter'}")


@pytest.mark.parametrize("case", CASES)
def test_it_matches_peft(warploom, tmp_path, case, report):
    model, server = prepare(warploom, tmp_path, case, "cpu", "--dtype", "float32")
    expected = peft_scores(model)
    with server:
        error = (scores(server, "one") - expected).abs().max().item()
        assert (scores(server, "base") - expected).abs().max() > 50 * FLOAT32_TOLERANCE
    report(max_error=error)
    assert error <= FLOAT32_TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_is_as_near_to_fp32_as_peft(warploom, gpu, tmp_path, case, dtype, report):
    require_dtype("cuda", dtype)
    model, server = prepare(warploom, tmp_path, case, "cuda", "--dtype", dtype)
    exact = peft_scores(model)
    theirs = (peft_scores(model.to("cuda", getattr(torch, dtype))) - exact).abs().mean().item()
    with server:
        error, without = ((scores(server, name) - exact).abs().mean() for name in ("one", "base"))
    report(ratio=error.item() / theirs)
    assert error <= MAX_RATIO * theirs < without / 3


def test_it_reads_the_inputs_of_a_product_in_fp8(warploom, tmp_path, device, report):
    model, server = prepare(warploom, tmp_path, "llama-all", device, "--quantization", "fp8")
    exact = peft_scores(model)
    with model.disable_adapter():
        exact_base = peft_scores(model)
    with server:
        error = (scores(server, "one") - exact).abs().mean().item()
        of_base = (scores(server, "base") - exact_base).abs().mean().item()
    report(ratio=error / of_base)
    assert error <= MAX_RATIO * of_base < (exact - exact_base).abs().mean() / 2


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    write_tiny(root / "base", "llama")
    write_adapter(root / "base", root / "a", 1)
    write_adapter(root / "base", root / "b", 2, r=16, target_modules=["v_proj", "down_proj"])
    return root


def modules(files):
    return ["--lora-modules", *(f"{name}={files / name}" for name in "ab")]


@pytest.mark.sanitize
@pytest.mark.parametrize("case", ["plain", "quantized", "drafts", "evicting"])
def test_no_row_depends_on_its_neighbours(warploom, files, device, case):
    def ask(server, name):
        return served(server, PROMPTS[:1], model=name, max_tokens=150)

    flags = {
        "plain": [],
        "quantized": ["--quantization", "int8" if device == "cpu" else "fp8"],
        "drafts": ["--speculate", "ngram"],
        "evicting": [],
    }[case]
    flags = [*ANYWHERE, "--device", device, *flags]
    with Server(warploom, files / "base", *flags) as server:
        alone = {"base": ask(server, "base")}
    flags = [*flags, *modules(files)]
    with Server(warploom, files / "base", *flags, "--no-enable-prefix-caching") as server:
        alone |= {name: ask(server, name) for name in "ab"}
    flags += ["--max-loras", 1] if case == "evicting" else []
    assert alone["base"] != alone["a"] != alone["b"]
    names = ["a", "base", "b"] * 4
    with Server(warploom, files / "base", *flags) as server, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda name: ask(server, name), names)) == [alone[n] for n in names]


@pytest.mark.sanitize
def test_adapters_come_and_go_while_it_serves(warploom, files):
    with (
        Server(warploom, files / "base", *FLAGS, *modules(files)) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        cards = server.get("/v1/models").json()["data"]
        assert [(card["id"], card["parent"]) for card in cards[1:]] == [
            ("a", "base"),
            ("b", "base"),
        ]
        assert server.get("/v1/models/b").json() == cards[2]
        long = {"model": "a", "n": 8, "max_tokens": 300}
        expected, of_b = served(server, **long), served(server, model="b")

        reply = pool.submit(served, server, **long)
        wait_until(lambda: server.metric("vllm:num_requests_running") > 0 or reply.done())
        admin(server, UNLOAD, lora_name="a")
        assert "'a' is not served" in refusal(server, 404, model="a")
        admin(server, LOAD, lora_name="a", lora_path=str(files / "b"))
        assert served(server, model="a") == of_b
        assert reply.result() == expected

        for name, cause in {"b": "loaded already", "base": "another name", "": "1 to 256"}.items():
            answer = admin(server, LOAD, 400, lora_name=name, lora_path=str(files / "a"))
            assert cause in answer["error"]["message"]
        assert "'c'" in admin(server, "/unload_lora_adapter", 400, lora_name="c")["message"]


def test_a_rank_over_the_limit_is_refused(warploom, files, device):
    flags = [*ANYWHERE, "--device", device, "--max-lora-rank", 8]
    with Server(warploom, files / "base", *flags) as server:
        admin(server, LOAD, lora_name="a", lora_path=str(files / "a"))
        refused = admin(server, LOAD, 400, lora_name="b", lora_path=str(files / "b"))
        assert "rank 16; --max-lora-rank allows 1 to 8" in refused["error"]["message"]


@pytest.mark.gpu
def test_a_gpu_must_be_asked_to_keep_room(warploom, files, gpu):
    with Server(warploom, files / "base", *ANYWHERE, "--device", "cuda") as server:
        refused = admin(server, LOAD, 400, lora_name="a", lora_path=str(files / "a"))
        assert "--enable-lora" in refused["error"]["message"]


def test_tgis_flag_and_parameter(warploom, tiny_chat, tmp_path):
    base = write_tiny(tmp_path / "base", "llama", vocab_size=49152)
    shutil.copy(tiny_chat / "tokenizer.json", base)
    for seed, name in enumerate("ab"):
        write_adapter(base, tmp_path / name, seed)
    listed = ",".join(f"{name}={tmp_path / name}" for name in "ab")
    with Server(warploom, base, *FLAGS, "--lora-adapters", listed) as server:
        texts = set()
        for name in ("a", "b", None):
            body = {"inputs": "Hello", "parameters": {"adapter_id": name, "max_new_tokens": 8}}
            texts.add(text := server.post("/generate", body).json()["generated_text"])
            same = server.complete(
                model=name or "base", prompt="Hello", max_tokens=8, temperature=0
            )
            assert text == same["choices"][0]["text"]
        assert len(texts) == 3


def test_an_adapter_cannot_hide_the_model(warploom, files):
    flags = [*FLAGS, "--lora-modules", f"base={files / 'a'}"]
    with pytest.raises(StartError, match="another name"), Server(warploom, files / "base", *flags):
        pass


def test_a_failed_load_keeps_updates_and_adapters(warploom, files, tmp_path):
    new = write_other(files / "base", tmp_path / "new")
    (write_tiny(tmp_path / "broken", "llama") / "tokenizer.json").write_text("{")
    with Server(warploom, files / "base", *FLAGS) as server:
        admin(server, "/update_weights_from_disk", model_path=str(new), weight_version="v")
        admin(server, LOAD, lora_name="a", lora_path=str(files / "a"))
        expected = served(server, model="a")
        admin(server, "/inferences/tensorrtllm/loadmodel", 400, model_path=str(tmp_path / "broken"))
        assert served(server, model="a") == expected
        assert server.complete(prompt=[1])["metadata"] == {"weight_version": "v"}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "key", ["(){30000}", "(.*)*x", ".*.*.*.*.*.*x", "(.|.)" * 40 + "x", ".**x"]
)
def test_a_costly_pattern_is_refused(warploom, files, tmp_path, key):
    path = shutil.copytree(files / "a", tmp_path / "a") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"alpha_pattern": {key: 2}}))
    with Server(warploom, files / "base", *FLAGS) as server:
        answer = admin(server, LOAD, 400, lora_name="a", lora_path=str(path.parent))
        assert "simplify" in answer["error"]["message"]


@pytest.mark.sanitize
def test_what_would_be_computed_wrongly_is_refused_by_name(warploom, files, tmp_path):
    saved = {
        "use_dora": {"use_dora": True},
        "modules_to_save": {"modules_to_save": ["norm"]},
        "lm_head": {"target_modules": ["lm_head"]},
        "embed_tokens": {"target_modules": ["embed_tokens", "q_proj"]},
    }
    for cause, settings in saved.items():
        write_adapter(files / "base", tmp_path / cause, **settings)
    edits = {
        "peft_type": "IA3",
        "bias": "all",
        "init_lora_weights": "pissa",
        "alora_invocation_tokens": [1],
        "alpha_pattern": {"(": 1},
    }
    for key, value in edits.items():
        path = shutil.copytree(files / "a", tmp_path / key) / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    wider = write_tiny(tmp_path / "wider", "llama", intermediate_size=208)
    write_adapter(wider, tmp_path / "gate_proj")

    with Server(warploom, files / "base", *FLAGS) as server:
        for cause in [*saved, *edits, "gate_proj", "adapter_config.json"]:
            answer = admin(server, LOAD, 400, lora_name="x", lora_path=str(tmp_path / cause))
            assert cause in answer["error"]["message"].replace(str(tmp_path / cause), "")
        assert len(server.get("/v1/models").json()["data"]) == 1
