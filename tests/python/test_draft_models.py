"""Drafts from a second model, an EAGLE-3 head, or DeepSeek's own layer."""

import copy
import functools
import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import test_parity_experts as experts
import torch
from harness.checkpoints import edit_config, write_tiny
from harness.draft_heads import DraftModel, Eagle3, Mtp
from harness.parity import FLOAT32_TOLERANCE, MAX_RATIO
from harness.ranks import layout
from harness.server import Server, StartError
from harness.updates import PROMPTS, admin, served
from safetensors.torch import load_file, save_file
from test_hub import DRAFTS, MODEL, hub, needed, server_with  # noqa: F401

ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
# So that prompts come in chunks, and the three of them preempt each other.
TIGHT = ["--max-num-seqs", 8, "--max-num-batched-tokens", 96, "--kv-cache-tokens", 384]
COIN = {"allowed_token_ids": [0, 1], "temperature": 100, "max_tokens": 90}
REQUESTS = [COIN, {"temperature": 100, "max_tokens": 90}, {"temperature": 0, "max_tokens": 70}]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @functools.cache
    def write(name):
        root, (kind, _, form) = tmp_path_factory.mktemp(name), name.partition("-")
        base, folder = root / "base", root / "drafter"
        if kind == "mtp":
            family = "deepseek_v3-yarn-low-rank-queries"
            base, _ = experts.write_case(root, family, num_hidden_layers=3)
            return SimpleNamespace(base=base, kind=kind, folder="", model=Mtp(base))
        write_tiny(base, "llama", num_hidden_layers=8 if kind == "eagle3" else 2)
        if kind == "eagle3":
            model = Eagle3(base, folder, form)
        else:
            model = DraftModel(write_tiny(folder, "qwen3", num_hidden_layers=1))
        return SimpleNamespace(base=base, kind=kind, folder=folder, model=model)

    return write


def flags_of(case):
    return [
        "--speculate",
        case.kind,
        *(["--speculative-model", case.folder] if case.folder else []),
    ]


@pytest.mark.parametrize("name", ["draft", "eagle3-original", "eagle3-speculators", "mtp"])
def test_logits_match_pytorch(warploom, cases, name, device, report):
    case, dtype = cases(name), "float32" if device == "cpu" else "float16"
    prompts = [",".join(map(str, prompt)) for prompt in (PROMPTS[0][:55], PROMPTS[1])]
    command = [warploom.with_name("draft_probe"), device, dtype, case.base, case.kind, case.folder]
    output = subprocess.run([*command, *prompts], stdout=subprocess.PIPE, check=True, timeout=120)
    lines = [json.loads(line) for line in output.stdout.splitlines()]
    assert {len(line["drafts"]) for line in lines} == {0, 1, 2}
    assert max(len(line["tokens"]) for line in lines) > 64

    def logprobs_by(model):
        rows = (model.logprobs(line["tokens"], line["drafts"]) for line in lines)
        return torch.stack(
            [
                row[[token for token, _ in line["top"]]]
                for row, line in zip(rows, lines, strict=True)
            ]
        )

    exact = logprobs_by(case.model)
    errors = (torch.tensor([[p for _, p in line["top"]] for line in lines]) - exact).abs()
    report(drafts=len(lines), max_error=errors.max().item())
    if device == "cpu":
        assert errors.max() <= FLOAT32_TOLERANCE
    else:
        theirs = (logprobs_by(copy.deepcopy(case.model).to(device, torch.float16)) - exact).abs()
        # Medians, as either side may choose another expert for a few rows.
        report(ratio=(errors.median() / theirs.median()).item())
        assert errors.median() <= MAX_RATIO * theirs.median()


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        pytest.param("draft", "", [], marks=pytest.mark.sanitize),
        pytest.param("eagle3-original", "", ["--quantization", "fp8"], marks=pytest.mark.sanitize),
        ("eagle3-speculators", "tp2", []),
        ("draft", "dp2", []),
        ("mtp", "", []),
        ("mtp", "tp2-ep", []),
    ],
)
def test_the_same_bits_as_without_drafts(warploom, cases, device, name, ranks, flags):
    case = cases(name)
    flags = [*TIGHT, "--device", device, *layout(ranks, device)[1], *flags]
    with Server(warploom, case.base, *flags) as server:
        expected = [served(server, **changes) for changes in REQUESTS]
    with Server(warploom, case.base, *flags, *flags_of(case)) as server:
        assert [served(server, **changes) for changes in REQUESTS] == expected
        assert 0 < server.metric(ACCEPTED) < server.metric(DRAFTED)


def test_a_model_is_always_right_about_itself_even_after_sleep(warploom, cases, device):
    base = cases("draft").base
    flags = ["--device", device, "--speculate", "draft", "--speculative-model", base]
    with Server(warploom, base, *TIGHT, *flags, "--enable-admin", "--enable-sleep-mode") as server:
        for temperature in (0, 1):
            for _ in range(2):  # The second finds its prefix.
                served(
                    server,
                    PROMPTS[:1],
                    max_tokens=100,
                    temperature=temperature,
                    logit_bias={"5": 3},
                )
            admin(server, "/sleep?level=2")
            admin(server, "/wake_up")
            admin(server, "/collective_rpc", method="reload_weights")
        assert server.metric(ACCEPTED) == server.metric(DRAFTED) > 280


@pytest.mark.sanitize
@pytest.mark.parametrize("vocabulary", [900, 1100])
def test_a_vocabulary_may_be_padded_otherwise(warploom, cases, tmp_path, vocabulary):
    base, drafter = cases("draft").base, write_tiny(tmp_path, "llama", vocab_size=vocabulary)
    changes = {"temperature": 100, "max_tokens": 90, "logit_bias": {"1002": 100, "3": 100}}
    with Server(warploom, base, *TIGHT) as server:
        expected = served(server, **changes)
    flags = ["--speculate", "draft", "--speculative-model", drafter]
    with Server(warploom, base, *TIGHT, *flags) as server:
        assert served(server, **changes) == expected
        assert server.metric(ACCEPTED) > 0


@pytest.mark.parametrize("name", ["draft", "eagle3-original"])
def test_useless_drafts_grow_rare(warploom, cases, device, name):
    case = cases(name)
    request = {"max_tokens": 400, "temperature": 0, "allowed_token_ids": [7]}
    with Server(warploom, case.base, "--device", device) as server:
        expected = served(server, PROMPTS[1:2], **request)
    with Server(warploom, case.base, "--device", device, *flags_of(case)) as server:
        assert served(server, PROMPTS[1:2], **request) == expected
        assert server.metric("vllm:spec_decode_num_drafts_total") < 25


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_random_weights_need_only_configs(warploom, cases, kind):
    case = cases("eagle3-original" if kind == "eagle3" else kind)
    with Server(warploom, case.base, "--random-weights", *TIGHT, *flags_of(case)) as server:
        served(server)
        assert server.metric(DRAFTED) > 0


def test_what_does_not_fit_is_named(warploom, cases, tmp_path):
    eagle, draft = cases("eagle3-original"), cases("draft")

    def refusal(base, *flags):
        with pytest.raises(StartError) as error, Server(warploom, base, *flags):
            pass
        return str(error.value)

    def changed(case, tensors=None, **settings):
        folder = shutil.copytree(case.folder, tmp_path / str(len(list(tmp_path.iterdir()))))
        edit_config(folder, **settings)
        path = folder / "model.safetensors"
        save_file(load_file(path) | (tensors or {}), path)
        return refusal(case.base, "--speculate", case.kind, "--speculative-model", folder)

    assert "norm_before_fc" in changed(eagle, norm_before_fc=True)
    assert "vocab_size" in changed(eagle, vocab_size=2000)
    assert "8 layers" in changed(eagle, eagle_aux_hidden_state_layer_ids=[0, 1, 8])
    assert "out of the vocabulary" in changed(eagle, {"d2t": torch.full([300], 1000)})
    assert "left over" in changed(eagle, {"input_norm.weight": torch.ones(4)})
    base = draft.base
    assert "draft_vocab_size" in refusal(base, "--speculate", "eagle3", "--speculative-model", base)
    assert "deepseek_v3" in refusal(base, "--speculate", "mtp")
    assert "need each other" in refusal(base, "--speculate", "draft")
    assert "--host-cache-gb" in refusal(base, *flags_of(draft), "--host-cache-gb", 1)
    plain, _ = experts.write_case(tmp_path / "plain", "deepseek_v3-yarn-low-rank-queries")
    assert "no layer for --speculate mtp" in refusal(plain, "--speculate", "mtp")


def test_every_process_of_mpirun_finds_a_drafter_by_its_id(hub):  # noqa: F811
    launcher, flags = layout("dp2-n2")
    with server_with(hub, MODEL, *DRAFTS, *flags, launcher=launcher) as server:
        assert server.complete(prompt=[1, 2], max_tokens=2, ignore_eos=True)["choices"]
