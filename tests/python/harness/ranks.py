"""Several ranks, as threads of one process or under Open MPI's mpirun."""

import importlib.util
import math
import os
import re
from pathlib import Path

# Over shared memory and loopback alone, whatever the machine's other interfaces.
MPIRUN = [
    *["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
    *["--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"],
]
FLAGS = {
    "tp": "--tensor-parallel-size",
    "pp": "--pipeline-parallel-size",
    "dp": "--data-parallel-size",
    "ep": "--enable-expert-parallel",
}


def _with_nccl(shared):
    """PyTorch's NCCL. It takes two ranks on one GPU only if they seem to be on two hosts."""
    [package] = importlib.util.find_spec("nvidia.nccl").submodule_search_locations
    settings = ["NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_RAS_ENABLE=0"]
    if shared:  # Or NCCL's streams may queue behind a rank of the process that waits for them.
        settings.append("CUDA_DEVICE_MAX_CONNECTIONS=32")
    host = "NCCL_HOSTID=$OMPI_COMM_WORLD_RANK" if shared else ""
    script = f'{host} LD_LIBRARY_PATH=$0:$LD_LIBRARY_PATH exec "$@"'
    return ["env", *settings, "sh", "-c", script, f"{package}/lib"]


def layout(name, device="cpu"):
    """Server's `launcher` and flags for a name like "tp2-pp2-ep-n2", where n counts processes.

    Unless WARPLOOM_TEST_GPUS gives each rank a GPU, they all share the first.
    """
    ranks = math.prod(map(int, re.findall(r"p(\d+)", name)))
    shared = ranks > int(os.environ.get("WARPLOOM_TEST_GPUS", "1"))
    launcher, flags, processes = [], ["--threads", 1], 1
    for word, count in re.findall(r"([a-z]+)(\d*)", name):
        if word == "n":
            processes = int(count)
            launcher = [*MPIRUN, "-n", count, *(_with_nccl(shared) if device == "cuda" else [])]
        else:
            flags += [FLAGS[word], *filter(None, [count])]
    if device == "cuda" and shared:
        flags += ["--devices", ",".join(["0"] * (ranks // processes))]
    return launcher, flags


def processes_of(marker):
    """By MPI rank, the ids of the live processes whose environment has WARPLOOM_TEST=marker."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            variables = path.read_bytes()
        except OSError:
            continue
        rank = re.search(rb"(?:^|\0)OMPI_COMM_WORLD_RANK=(\d+)", variables)
        if rank and f"WARPLOOM_TEST={marker}".encode() in variables.split(b"\0"):
            found[int(rank[1])] = int(path.parent.name)
    return found
