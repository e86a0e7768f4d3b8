// Planning and launching the products of kernels/portable/gemm.h.
#pragma once

#include <vector>

#include "cuda/kernel_sets.h"
#include "cuda/kernels/portable/gemm.h"
#include "cuda/product.h"
#include "cuda/stream.h"

namespace warploom::cuda::portable {

Format format_of(const Linear& weight, const GpuKernels& kernels);

// Every tile that can run the shape, and the one that we expect to be fastest. No choice here
// changes a bit of the result.
std::vector<Tile> tiles_for(const GemmShape& shape, Format format, const GpuKernels& kernels);
Tile plan_tile(const GemmShape& shape, Format format, const GpuShape& gpu);

// A transfer runs before or after the product, not beside it.
void launch_gemm(Stream& stream, const Product& product);
void launch_gemm(Stream& stream, const Product& product, const Tile& tile);

}  // namespace warploom::cuda::portable
