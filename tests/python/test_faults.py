"""Each fault gives every request that it touches a clear error, and /health tells the truth."""

import contextlib
import json
import os
import resource
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from harness.checkpoints import write_tiny
from harness.server import Server, StartError, wait_until
from harness.updates import SMALL, admin, refusal, served, write_other
from harness.wire import ENDLESS, SHORT, ask, begin_stream, receive, request

UPDATE = "/update_weights_from_disk"
ADMIN = [*SMALL, "--enable-admin", "--enable-sleep-mode"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Large enough that to read one takes milliseconds."""
    root = tmp_path_factory.mktemp("pair")
    first = write_tiny(root / "first", "llama", intermediate_size=8192, num_hidden_layers=4)
    return first, write_other(first, root / "second")


def health(server):
    response = server.get("/health")
    return response.status_code, response.json().get("message", "")


def has_mapped(pid, file):
    return str(file) in Path(f"/proc/{pid}/maps").read_text()


def shrink(file):
    os.truncate(file, 4096)


def overwrite(file):
    with file.open("r+b") as stream:
        stream.seek(-4096, os.SEEK_END)
        stream.write(bytes(4096))


@pytest.mark.parametrize("change", [shrink, overwrite])
def test_a_checkpoint_that_changes_before_its_turn_changes_nothing(
    warploom, pair, tmp_path, change
):
    file = shutil.copytree(pair[1], tmp_path / "saving") / "model.safetensors"
    with Server(warploom, pair[0], *ADMIN, "--device=cpu") as server, ThreadPoolExecutor() as pool:
        before = served(server)
        with begin_stream(server, ENDLESS | {"max_tokens": 500}):  # The update waits for it.
            update = pool.submit(admin, server, UPDATE, 503, model_path=str(file.parent))
            wait_until(lambda: has_mapped(server.process.pid, file))
            change(file)
        assert f"{file} changed while it was read" in update.result()["message"]
        assert (health(server)[0], served(server)) == (200, before)


def test_a_save_by_renaming_does_not_disturb_an_update(warploom, pair, tmp_path):
    file = shutil.copytree(pair[0], tmp_path / "saving") / "model.safetensors"
    with Server(warploom, pair[0], *ADMIN, "--device=cpu") as server, ThreadPoolExecutor() as pool:
        before = served(server)
        with begin_stream(server, ENDLESS | {"max_tokens": 500}):
            update = pool.submit(admin, server, UPDATE, model_path=str(file.parent))
            wait_until(lambda: has_mapped(server.process.pid, file))
            Path(shutil.copy(pair[1] / file.name, tmp_path)).rename(file)
        assert (update.result()["weight_version"], served(server)) == ("1", before)


@contextlib.contextmanager
def changed_in_mid_read(server, file, change):
    """Only once the server has more of it in memory than its header."""
    smaps, done = Path(f"/proc/{server.process.pid}/smaps"), threading.Event()

    def watch():
        while not done.is_set():
            fields = smaps.read_text().partition(str(file))[2].split()
            if fields and int(fields[fields.index("Rss:") + 1]) > 256:
                return change(file)
        return None

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
        watcher.result()


@pytest.mark.parametrize("change", [shrink, overwrite])
def test_a_checkpoint_that_changes_in_mid_read_is_never_served(
    warploom, pair, tmp_path, device, change
):
    with Server(warploom, pair[1], *ADMIN, f"--device={device}") as server:
        right = served(server)
        admin(server, UPDATE, model_path=str(pair[0]))
        intact = served(server)

        def is_caught():
            admin(server, UPDATE, model_path=str(pair[1]))
            shutil.rmtree(tmp_path / "saving", ignore_errors=True)
            file = shutil.copytree(pair[0], tmp_path / "saving") / "model.safetensors"
            with changed_in_mid_read(server, file, change):
                update = server.post(UPDATE, {"model_path": str(file.parent)})
            if health(server)[0] == 503:
                assert update.status_code == 503
                return True
            # The change came before the first weight was replaced, or after the last was read.
            assert served(server) == (intact if update.is_success else right)
            return False

        wait_until(is_caught)
        for message in health(server)[1], refusal(server, 503):
            assert "update failed midway" in message
            assert "changed while it was read" in message
        admin(server, UPDATE, model_path=str(pair[1]))
        assert (health(server)[0], served(server)) == (200, right)


def test_a_loaded_model_needs_its_files_no_more(warploom, pair, tmp_path, device):
    folder = shutil.copytree(pair[0], tmp_path / "model")
    with Server(warploom, folder, *SMALL, f"--device={device}") as server:
        before = served(server)
        shrink(folder / "model.safetensors")
        assert served(server) == before


@contextlib.contextmanager
def spare_memory(server, megabytes):
    status = Path(f"/proc/{server.process.pid}/status").read_text().split()
    cap = 1024 * int(status[status.index("VmData:") + 1]) + (megabytes << 20)
    usual = resource.prlimit(server.process.pid, resource.RLIMIT_DATA)
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, usual[1]))
    yield
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, usual)


@pytest.mark.parametrize(
    "large",
    [{"user": "a" * 30_000_000}, {"prompt": [1] * 2_000_000}],
    ids=["while it arrives", "while it is parsed"],
)
def test_a_request_for_which_the_host_has_no_memory_fails_alone(warploom, tiny, large):
    with Server(warploom, tiny, "--random-weights", "--device=cpu") as server:
        before = server.complete(**SHORT, logprobs=1)["choices"]
        with spare_memory(server, 16):
            status, body = ask(server, request(SHORT | large))
            assert status == 503
            assert "out of memory" in json.loads(body)["error"]["message"]
            assert health(server)[0] == 200
            assert server.complete(**SHORT, logprobs=1)["choices"] == before


def test_a_model_for_which_the_host_has_no_memory_is_refused(warploom):
    model = Path(__file__).parents[2] / "bench/models/llama-3.1-8b"
    command = ["prlimit", f"--data={1 << 29}", warploom, "serve", model, "--random-weights"]
    result = subprocess.run([*command, "--device=cpu"], capture_output=True, text=True, timeout=60)
    assert (result.returncode, "memory" in result.stderr) == (1, True), result.stderr


@pytest.mark.gpu
def test_an_error_in_a_kernel_ends_every_request(warploom, tiny, gpu, tmp_path):
    env = {"LD_PRELOAD": str(warploom.parent / "gpu_fault"), "GPU_FAULT_FILE": str(tmp_path / "go")}
    flags = ["--random-weights", "--device=cuda", *SMALL[:4], "--kv-cache-tokens=65536"]
    with Server(warploom, tiny, *flags, env=env) as server, ThreadPoolExecutor() as pool:
        with begin_stream(server, ENDLESS | {"n": 2}) as stream:
            queued = pool.submit(refusal, server, 500, **ENDLESS)
            wait_until(lambda: server.metric("vllm:num_requests_waiting") > 0)
            (tmp_path / "go").touch()
            last_event = receive(stream)[1].strip().rpartition(b"\n\ndata: ")[2]
        assert "CUDA error" in json.loads(last_event)["error"]["message"]
        assert "CUDA error" in queued.result()
        assert "CUDA error" in refusal(server, 503)
        assert health(server)[0] == 503
        assert "CUDA error" in health(server)[1]


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_a_gpu_without_memory_refuses_to_start_or_wake(warploom, pair, gpu):
    total = torch.cuda.mem_get_info()[1]
    tokens = int(0.4 * total) // (4 * 2 * 2 * 64 * 2)
    flags = ["--device=cuda", *ADMIN[:4], *ADMIN[6:], f"--kv-cache-tokens={tokens}"]
    with Server(warploom, pair[0], *flags) as server:
        before = served(server)
        admin(server, "/sleep")
        taken = torch.empty(int(0.62 * total), dtype=torch.uint8, device="cuda")
        assert "stays asleep" in admin(server, "/wake_up", 503)["error"]["message"]
        assert "asleep" in refusal(server, 503)
        with pytest.raises(StartError, match=r"exit status 1: .*GiB free; lower it"):
            Server(warploom, pair[0], *flags).__enter__()
        del taken
        torch.cuda.empty_cache()
        admin(server, "/wake_up")
        assert (health(server)[0], served(server)) == (200, before)
