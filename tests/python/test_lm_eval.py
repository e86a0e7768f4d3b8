"""lm-eval scores a task through the server as it does through transformers."""

import json

import pytest
from harness.server import Server

# Model-labelled. The right choice is the first.
ITEMS = [
    ("The capital of Italy is", ["Rome", "Madrid", "a small boat"]),
    ("Two plus two equals", ["four", "seventeen", "blue"]),
    ("Water freezes into", ["ice", "steam", "sand"]),
    ("In German, 'the street' is", ["die Straße", "das Café", "l'été"]),
    ("A spider's legs number", ["eight", "two", "six"]),
]


def test_local_completions_scores_as_the_hf_back_end(warploom, smollm, tmp_path, report):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    data = tmp_path / "items.jsonl"
    data.write_text("\n".join(json.dumps({"text": t, "choices": c}) for t, c in ITEMS))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }

    def evaluate(back_end, **arguments):
        results = lm_eval.simple_evaluate(
            back_end,
            arguments,
            tasks=[dict(task)],
            task_manager=TaskManager(include_defaults=False),
            batch_size=15,
            device="cpu",
            bootstrap_iters=0,
        )
        scores = [
            pair for sample in results["samples"]["facts"] for pair in sample["filtered_resps"]
        ]
        return results["results"]["facts"], *zip(*scores, strict=True)

    flags = ("--device", "cpu", "--dtype", "float32", "--served-model-name", "smollm")
    with Server(warploom, smollm, *flags) as server:
        metrics, logprobs, greedy = evaluate(
            "local-completions",
            base_url=f"{server.url}/v1/completions",
            model="smollm",
            tokenizer=str(smollm),
            tokenizer_backend="huggingface",
        )
    hf_metrics, hf_logprobs, hf_greedy = evaluate("hf", pretrained=str(smollm), dtype="float32")
    error = max(abs(ours - theirs) for ours, theirs in zip(logprobs, hf_logprobs, strict=True))
    report(accuracy=metrics["acc,none"], largest_logprob_difference=error)
    assert len(logprobs) == 15
    assert (metrics, greedy) == (hf_metrics, hf_greedy)
    assert error < 1e-3
