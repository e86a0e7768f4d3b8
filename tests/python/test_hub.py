"""Fetching a model by its id, from a stand-in for the Hub on the loopback interface."""

import hashlib
import json
import shutil
import signal
from pathlib import Path

import pytest
from harness.checkpoints import write_tiny
from harness.hub import COMMIT, ERROR_PAGE, MODEL, OLD_COMMIT, OLD_NAMES, Hub
from harness.server import Server, wait_until
from huggingface_hub import hf_hub_download

pytestmark = pytest.mark.sanitize

TOKENIZER = Path(__file__).parents[1] / "text/data/byte_level/tokenizer.json"
NOT_NEEDED = ["consolidated.safetensors", "original/model.safetensors", "pytorch_model.bin"]


@pytest.fixture(scope="module")
def needed(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("hub_model"), "llama", sharded=True)
    shutil.copy(TOKENIZER, folder)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def hub(needed, warploom, tmp_path):
    with Hub(needed | dict.fromkeys(NOT_NEEDED, b"large"), warploom, tmp_path / "дом 家") as server:
        yield server


def shards(files):
    return sorted(name for name in files if name.startswith("model-"))


def assert_works(result):
    assert result.returncode == 0, result.stderr


def assert_refused(result, *words):
    assert result.returncode == 1
    assert all(word in result.stderr for word in words), result.stderr


@pytest.mark.parametrize("is_mirror", [False, True])
def test_fetches_only_what_is_needed_and_only_once(hub, needed, is_mirror):
    hub.is_mirror = is_mirror
    first = hub.run()
    assert_works(first)
    assert hub.fetched() == sorted(needed)
    assert shards(needed)[0] in first.stderr
    assert_works(hub.run())
    assert hub.requests == []


def test_fetches_side_files_but_no_shard_of_towers(hub, needed):
    sides = ["quantize_config.json", "quant_config.json", "hf_quant_config.json"]
    sides += ["chat_template.json", "processor_config.json"]
    hub.files |= {name: json.dumps({"name": name}).encode() for name in sides}
    hub.files["towers.safetensors"] = b"large"
    index = json.loads(needed["model.safetensors.index.json"])
    for tower in ("vision_tower", "model.audio_tower", "multi_modal_projector"):
        index["weight_map"][f"{tower}.weight"] = "towers.safetensors"
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "NVFP4"}}'
    assert_refused(hub.run("--random-weights"), "hf_quant_config.json", "NVFP4")
    assert set(sides) <= set(hub.fetched())

    shutil.rmtree(hub.home)
    for name in sides[:3]:
        del hub.files[name]
    assert_works(hub.run())
    assert hub.fetched() == sorted([*needed, *sides[3:]])
    assert_works(hub.run(HF_HUB_OFFLINE="1"))


@pytest.mark.parametrize("revision", OLD_NAMES)
def test_a_revision_has_its_own_files(hub, revision):
    hub.old_files["chat_template.jinja"] = b"{{ raise_exception('the old template') }}"
    old = f"{MODEL}@{revision}"
    assert_works(hub.run())
    assert_refused(hub.run(model=old, HF_HUB_OFFLINE="1"), old, "HF_HUB_OFFLINE")
    assert_refused(hub.run(model=old), "the old template")
    assert hub.fetched() == ["chat_template.jinja"]  # The commits share the others.
    assert_refused(hub.run("--revision", revision), "the old template")
    assert hub.requests == []
    assert_works(hub.run())
    cache = {"cache_dir": hub.home / "hub", "local_files_only": True}
    assert OLD_COMMIT in hf_hub_download(MODEL, "config.json", revision=revision, **cache)


def test_names_a_wrong_revision(hub):
    assert_refused(hub.run(model=f"{MODEL}@v9"), f"{MODEL}@v9", "revision")
    assert_refused(hub.run("--revision=v1.0", model=f"{MODEL}@v9"), "give one")
    for revision in ("", "v1..v2", "my branch"):
        assert_refused(hub.run(model=f"{MODEL}@{revision}"), f"the revision is '{revision}'")
        assert hub.requests == []


def server_with(hub, model, *flags, **settings):
    env = {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(hub.home), "HF_HUB_OFFLINE": "0"}
    env["HF_HUB_CACHE"] = str(hub.home / "hub")
    return Server(hub.warploom, model, "--device=cpu", *flags, env=env, **settings)


DRAFTS = ["--speculate=draft", f"--speculative-model={MODEL}"]
LOAD = "/inferences/tensorrtllm/loadmodel"


def test_a_later_load_finds_a_drafter_by_its_id(hub):
    with server_with(hub, None, "--enable-admin", *DRAFTS) as server:
        assert server.post(LOAD, {"engine_path": MODEL}).status_code == 200


def test_a_later_load_refuses_a_config_before_its_weights(hub):
    config = json.loads(hub.files["config.json"]) | {"model_type": "mamba"}
    hub.files["config.json"] = json.dumps(config).encode()
    with server_with(hub, None, "--enable-admin") as server:
        assert "supported type" in server.post(LOAD, {"engine_path": MODEL}).text
    assert shards(hub.fetched()) == []


def test_a_folder_of_the_cache_is_a_model(hub, needed):
    assert_works(hub.run())
    repository = hub.home / "hub/models--org--tiny"
    snapshot = repository / "snapshots" / COMMIT
    assert_works(hub.run(model=repository))
    assert_works(hub.run(model=snapshot))
    assert hub.requests == []

    shard = shards(needed)[1]
    (snapshot / shard).resolve().unlink()
    assert_refused(hub.run(model=snapshot), shard, "broken link")
    assert_works(hub.run())
    assert hub.fetched() == [shard]


def test_python_reads_our_cache(hub, needed, tmp_path):
    cache = tmp_path / "elsewhere"
    assert_works(hub.run(HF_HUB_CACHE=str(cache)))
    for name, content in needed.items():
        path = hf_hub_download(MODEL, name, cache_dir=cache, local_files_only=True)
        assert Path(path).read_bytes() == content


def fill_cache_with_python(hub, names):
    for name in names:
        hf_hub_download(MODEL, name, cache_dir=hub.home / "hub", endpoint=hub.endpoint, token=False)


@pytest.mark.parametrize("left_out", ["chat_template.jinja", "generation_config.json"])
def test_we_read_pythons_cache_and_complete_it(hub, needed, left_out):
    hub.files |= {"tokenizer_config.json": b"{}", "chat_template.jinja": b"Hello"}
    fill_cache_with_python(hub, hub.files.keys() - {left_out, *NOT_NEEDED})
    assert_works(hub.run(HF_HUB_OFFLINE="1"))
    assert hub.requests == []
    assert_works(hub.run())
    assert hub.fetched() == [left_out]
    assert_works(hub.run())
    assert hub.requests == []


def test_a_partial_cache_serves_when_the_hub_does_not(hub, needed):
    fill_cache_with_python(hub, needed)
    hub.faults["chat_template.jinja"] = "silent"
    result = hub.run(HF_HUB_DOWNLOAD_TIMEOUT="1")
    assert_works(result)
    assert "using the cached part" in result.stderr


def test_random_weights_fetch_no_weights(hub):
    assert_works(hub.run("--random-weights"))
    assert hub.fetched() == ["config.json", "generation_config.json", "tokenizer.json"]
    assert_refused(hub.run(HF_HUB_OFFLINE="true"), MODEL, "HF_HUB_OFFLINE")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cut", "try again"),
        ("error-page", f"got {len(ERROR_PAGE)} bytes"),
        ("silent", "nothing for 2 s"),
        ("stalled", "nothing for 2 s"),
    ],
)
def test_a_broken_download_goes_on_from_that_file(hub, needed, fault, cause):
    broken = shards(needed)[1]
    hub.faults[broken] = fault
    assert_refused(hub.run(HF_HUB_DOWNLOAD_TIMEOUT="2"), broken, cause)
    assert list(hub.home.rglob(broken)) == []
    hub.faults.clear()
    assert_works(hub.run())
    assert hub.fetched() == shards(needed)[1:]


def test_a_full_disk_leaves_no_file_that_passes_for_whole(hub, needed):
    broken = shards(needed)[1]
    blob = hub.home / "hub/models--org--tiny/blobs" / hashlib.sha1(needed[broken]).hexdigest()
    blob.parent.mkdir(parents=True)
    (part := blob.with_suffix(".incomplete")).symlink_to("/dev/full")
    assert_refused(hub.run(), broken, "No space left")
    assert (list(hub.home.rglob(broken)), blob.exists()) == ([], False)
    part.unlink(missing_ok=True)
    assert_works(hub.run())
    assert hub.fetched() == shards(needed)[1:]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_download_goes_on_from_that_file(hub, needed, stop):
    broken = shards(needed)[1]
    hub.faults[broken] = "stalled"
    part = f"{hashlib.sha1(needed[broken]).hexdigest()}.incomplete"
    with hub.start() as process:
        wait_until((hub.home / "hub/models--org--tiny/blobs" / part).exists)
        process.send_signal(stop)
    assert process.returncode == -stop
    assert_refused(hub.run(HF_HUB_OFFLINE="1"), "completely")
    hub.faults.clear()
    assert_works(hub.run())
    assert hub.fetched() == shards(needed)[1:]


def test_two_programs_share_one_download(hub, needed):
    hub.faults[shards(needed)[1]] = "held"
    with hub.start() as first:
        wait_until(lambda: shards(needed)[1] in hub.fetched())
        with hub.start() as second:
            line = second.stderr.readline()
            hub.closing.set()
            logs = [process.communicate(timeout=60)[1] for process in (first, second)]
    assert "waiting for another download" in line
    assert (first.returncode, second.returncode) == (0, 0), logs
    assert hub.fetched() == sorted(needed)


def test_names_a_time_limit_that_is_no_number(hub):
    assert_refused(hub.run(HF_HUB_DOWNLOAD_TIMEOUT="soon"), "HF_HUB_DOWNLOAD_TIMEOUT is 'soon'")


def test_a_gated_model_needs_a_token(hub):
    hub.authorization = "Bearer made-up"
    assert_refused(hub.run(), MODEL, "HF_TOKEN")
    assert_refused(hub.run(HF_TOKEN="another"), "config.json", "403", "ask for access")
    assert_works(hub.run(HF_TOKEN="made-up"))
    assert_works(hub.run())  # From the cache.


def test_names_what_the_hub_lacks(hub, needed):
    assert_refused(hub.run(model="org/tinny"), "org/tinny", "spelling")
    del hub.files[shards(needed)[-1]]
    assert_refused(hub.run(), shards(needed)[-1])
    shutil.rmtree(hub.home)
    del hub.files["model.safetensors.index.json"]
    assert_refused(hub.run(), "Only safetensors", "pytorch_model.bin")
    shutil.rmtree(hub.home)
    hub.files = {"tiny-Q4_K_M.gguf": b"GGUF"}
    assert_refused(hub.run(), MODEL, "GGUF", "made from")


@pytest.mark.parametrize("path", ["./absent", "/absent", "absent/deep/folder", "", __file__])
def test_a_path_is_never_taken_for_an_id(hub, path):
    assert_refused(hub.run(model=path), f"'{path}'", "folder")
    assert hub.requests == []
