// quantization.h, one value at a time, as the reference for both back ends.
#pragma once

#include <gtest/gtest.h>

#include <span>
#include <vector>

#include "backend/backend.h"

namespace warploom {

// How many values of a row of `cols` share a scale.
int run_of(const Codes& codes, int cols);

// What [*, cols] values become if each `run` of a row shares a scale.
std::vector<float> quantized(std::span<const float> values, int cols, int run,
                             Quantization quantization);

// What an FP8 cache makes of one key or value.
std::vector<double> as_cached(std::vector<double> head);

// Whether `actual` is `plain` as `codes` hold it, where `plain` is off by up to `rounding`.
testing::AssertionResult holds_codes_of(std::span<const float> actual, std::span<const float> plain,
                                        int cols, const Codes& codes, double rounding);

// A weight of zeros, to ask a back end for the input that it would take.
const Linear& pack_reader(Backend& backend, int inputs, Quantization quantization);

}  // namespace warploom
