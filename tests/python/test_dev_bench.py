"""`./dev bench`: what it records and draws, never how fast anything is."""

import dataclasses
import json
import shutil
import sys
from xml.etree import ElementTree

import pytest

from tools.driver import cli, cuda
from tools.driver.bench import chart, command, measure, results, tables
from tools.driver.bench.figures import LLAMA, Baseline, Figure, Http, Step, Throughput


@pytest.fixture
def dev_bench(tmp_path, monkeypatch):
    """Works on copies of the checked-in files, with a GPU whose programs are scripts."""
    for name in ("RESULTS", "PAGE", "README", "CHART"):
        original = getattr(command, name)
        monkeypatch.setattr(command, name, shutil.copy(original, tmp_path / original.name))
    scripts = {
        "warploom": 'case "$*" in *--input=1000*) echo full >&2; exit 1;; esac\n'
        """echo '{"tokens_s": 56624, "requests": 1234}'""",
        "kernel_bench": """echo '{"name": "attention_prefill", "value": 30}'""",
        "python": 'shift; for name; do echo "{\\"name\\": \\"$name\\", \\"value\\": 20}"; done',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(cuda, "gpu_present", lambda: True)
    monkeypatch.setattr(cuda, "gpu_name", lambda: "A <GPU>")

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["dev", "bench", f"--prebuilt={tmp_path}", *flags])
        return cli.main()

    return run


def written():
    files = (command.RESULTS, command.PAGE, command.README, command.CHART)
    return [file.read_text() for file in files]


def test_the_page_and_the_chart_show_the_recorded_results():
    recorded = results.read(command.RESULTS)
    _, page, readme, svg = written()
    drawn = tables.rewrite(page, recorded), tables.rewrite_headlines(readme, recorded)
    assert (*drawn, chart.draw(recorded)) == (page, readme, svg), "run ./dev bench --draw"


def test_a_run_replaces_what_it_measured_and_outlasts_a_failure(dev_bench, capsys):
    before = results.read(command.RESULTS)
    assert dev_bench("--only=128-128", "--only=throughput-1000", "--only=kernel*prefill") == 1
    errors = capsys.readouterr().err
    assert "full" in errors
    assert errors.endswith("not measured: throughput-1000-1000\n")

    after = results.read(command.RESULTS)
    changed = {name: result for name, result in after.items() if result != before.get(name)}
    assert before.keys() <= after.keys()
    assert [dataclasses.astuple(result)[:6] for result in changed.values()] == [
        ("throughput-128-128", 56624, 28312, "TensorRT-LLM 1.0", True, "A <GPU>"),
        ("kernel-attention-prefill", 30, 20, "cuDNN", False, "A <GPU>"),
    ]
    row = "| 56,624 | 28,312 | TensorRT-LLM 1.0 (published) | 2.00 | 1,234 |"
    assert row in command.PAGE.read_text()
    assert "writes 56,624 tokens" in command.README.read_text()
    shown = list(ElementTree.parse(command.CHART).getroot())
    at = [element.text for element in shown].index("56,624 (2.00×)")
    ours, _, theirs, label = shown[at - 1 : at + 3]
    assert float(ours.get("width")) == pytest.approx(2 * float(theirs.get("width")), abs=0.2)
    assert label.text == "28,312 TensorRT-LLM 1.0 (published)"


def test_results_from_another_machine_are_merged_only_by_draw(dev_bench, tmp_path):
    before, elsewhere = written(), f"--results={tmp_path}/elsewhere.jsonl"
    assert dev_bench("--only=llama", elsewhere) == 0
    assert written() == before
    assert dev_bench("--draw", elsewhere) == 0
    assert command.PAGE.read_text().count("| 56,624 | 20 | Vendor floor |") == 5


def test_a_figure_without_a_baseline_shows_its_experts(dev_bench, tmp_path):
    report = json.dumps({"tokens_s": 400, "experts_touched": 5.96})
    (tmp_path / "warploom").write_text(f"#!/bin/sh\necho '{report}'")
    assert dev_bench("--only=deepseek*decode-1") == 0
    result = results.read(command.RESULTS)["experts-deepseek-v2-lite-decode-1"]
    assert (result.ours, result.baseline, result.experts) == (400, None, 6.0)
    assert "context 256 | 400 |" in command.PAGE.read_text()


def test_a_cpu_figure_brings_its_own_baseline_and_hardware(dev_bench, tmp_path):
    report = json.dumps({"tokens_s": 90, "llamacpp_tokens_s": 60, "hardware": "A CPU"})
    (tmp_path / "python").write_text(f"#!/bin/sh\necho '{report}'")
    assert dev_bench("--only=cpu-decode-16-int8") == 0
    got = dataclasses.astuple(results.read(command.RESULTS)["cpu-decode-16-int8"])
    assert got[1:6] == (90, 60, "llama.cpp, Q8_0", False, "A CPU")
    assert got[6].endswith("--weights=int8 --phase=decode --batch=16")


def test_a_quick_run_or_one_without_a_gpu_records_nothing(dev_bench, monkeypatch, capsys):
    before = written()
    assert dev_bench("--quick", "--only=128-128") == 0
    assert capsys.readouterr().out.startswith("throughput-128-128: 56,624 beside 28,312")
    monkeypatch.setattr(cuda, "gpu_present", lambda: False)
    assert dev_bench("--only=llama") == 0
    assert "skipping 9 of the figures, which need a GPU" in capsys.readouterr().err
    assert written() == before


@pytest.mark.parametrize("change", [{"figure": "other"}, {"baseline": 0}, {"ours": "1"}, {"x": 1}])
def test_a_bad_result_is_named_and_not_merged(dev_bench, tmp_path, capsys, change):
    before = written()
    good = json.loads(before[0].splitlines()[0])
    (tmp_path / "bad").write_text(f"{json.dumps(good)}\n{json.dumps(good | change)}")
    assert dev_bench("--draw", f"--results={tmp_path}/bad") == 1
    assert "line 2 of" in capsys.readouterr().err
    assert written() == before


@pytest.mark.parametrize(
    ("work", "requests"),
    [(Step(LLAMA, "decode", 2, 8), None), (Throughput(60, 4), 12), (Http(8, 4, clients=2), 6)],
)
def test_the_real_program_takes_the_commands(warploom, tiny, tmp_path, monkeypatch, work, requests):
    (tmp_path / LLAMA).symlink_to(tiny)
    monkeypatch.setattr(measure, "_MODELS", tmp_path)
    monkeypatch.setattr(measure, "CACHE", tmp_path)
    flags = ("--random-weights", "--device=cpu", "--kv-cache-tokens=256")
    monkeypatch.setattr(measure, "_ON_GPU", flags)
    figure = Figure("", "", work, Baseline(""))
    got = measure.Bench([figure], warploom.parent, [sys.executable], quick=False).measure(figure)
    assert got.ours > 0
    assert (got.requests, got.baseline is not None) == (requests, isinstance(work, Http))
