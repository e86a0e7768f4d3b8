"""warploom.memory, on PyTorch's own tensors."""

import importlib

import pytest
import torch

GIB = 1 << 30


@pytest.fixture
def memory(wl):
    return importlib.import_module("warploom.memory")


def is_mapped(tensor):
    """The driver's word, as other processes move the count of free memory."""
    from cuda.bindings import driver  # It comes with PyTorch for CUDA.

    status, handle = driver.cuMemRetainAllocationHandle(tensor.data_ptr())
    if status == driver.CUresult.CUDA_SUCCESS:
        driver.cuMemRelease(handle)
    return status == driver.CUresult.CUDA_SUCCESS


@pytest.mark.gpu
def test_tags_pause_apart_and_a_graph_survives(memory, gpu):
    with memory.region("kept", enable_cpu_backup=True):
        kept = torch.randn(GIB // 4, device="cuda")
    with memory.region("dropped"):
        dropped = torch.ones(1000, device="cuda")
    outside = kept.clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dropped += kept[:1000]

    for _ in range(2):
        memory.pause("kept")
    assert (is_mapped(kept), is_mapped(dropped)) == (False, True)
    memory.pause()
    assert not is_mapped(dropped)
    for _ in range(2):
        memory.resume()
    graph.replay()
    assert torch.equal(kept, outside)
    assert torch.equal(dropped, outside[:1000])


@pytest.mark.gpu
def test_misuse_is_refused_and_does_no_harm(memory, gpu):
    with memory.region("used", enable_cpu_backup=True):
        values = torch.arange(100, device="cuda")
        with pytest.raises(RuntimeError, match="nested"), memory.region("inner"):
            pass
        with pytest.raises(RuntimeError, match="leave the region 'used'"):
            memory.pause()
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1024 * GIB, device="cuda")
    memory.pause("used")
    with pytest.raises(RuntimeError, match="'used' is paused"), memory.region("used"):
        pass
    memory.resume("used")
    assert values.tolist() == list(range(100))


def test_an_unknown_tag_is_named(memory):
    with pytest.raises(ValueError, match="no region has the tag 'wieghts'"):
        memory.pause("wieghts")
