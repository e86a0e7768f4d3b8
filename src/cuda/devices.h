// What the engine asks of GPUs without a back end.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

namespace warploom {

// Why this program cannot use a GPU here (no kernels built in, no driver, no card), with the
// remedy; nothing when it can.
std::optional<std::string> cuda_unavailable(int gpu = 0);
// Whether that is for another reason than a machine or a build that has nothing to do with GPUs.
bool has_unfit_gpu();

// One of kernel_wishes(), for the whole process, before it uses a GPU.
void wish_for_kernels(const std::string& kernels);

// Throws InputError unless kernels on one GPU can use the other's memory.
void check_cuda_link(int gpu, int other);

// For tensors that another library of this process has put on a GPU.
void wait_for_gpu(int gpu);
void copy_from_gpu(int gpu, const std::byte* from, std::span<std::byte> to);

}  // namespace warploom
