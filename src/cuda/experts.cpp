#include "cuda/experts.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "cuda/kernels/rows.h"
#include "cuda/matrices.h"

namespace warploom::cuda {
namespace {

constexpr int kShortestSpan = 8;
constexpr int kStepsInFlight = 2;

}  // namespace

// A tile copies the scales of 16 rows from a span's first.
int routed_rows(ExpertsShape shape, int tokens) {
  return tokens * shape.top_k + (kSpanAlignment - 1) * shape.experts + 16;
}

// While weights bound the time, a span has room for twice the mean, so that few are read twice.
// Two blocks share a weight, which spares L2, where that outweighs the last span's empty rows.
Spans plan_spans(int experts, int choices, bool unfolds) {
  const int mean = ceil_div(choices, experts);
  int rows = std::clamp(static_cast<int>(std::bit_ceil(2U * mean)), kShortestSpan, 64);
  if (mean > 48) rows = mean >= 512 && !unfolds ? 256 : 128;
  return {.rows = rows, .expected = std::max(std::min(experts, choices), ceil_div(choices, rows))};
}

Experts::Experts(Stream& stream, ExpertsShape shape, int max_tokens)
    : counters_(allocate_device(sizeof(Counters))),
      choices_(allocate_device(sizeof(Choice) * max_tokens * shape.top_k)),
      span_list_(allocate_device(sizeof(Span) *
                                 (shape.experts + max_tokens * shape.top_k / kShortestSpan))),
      state_{nullptr, shape, reinterpret_cast<Choice*>(choices_.get()), counters()->rows},
      loads_(allocate_pinned(kStepsInFlight * sizeof(ExpertLoad))) {
  stream.clear(counters_.get(), sizeof(Counters));
}

void Experts::expect(const PackedLinear& weight) {
  unfolds_ = unfolds_ || weight.quantization == Quantization::kMxFloat4;
}

void Experts::route(Stream& stream, const int32_t* rows, int max_rows, const Routing& routing,
                    const Matrix& logits) {
  state_.rows = rows;
  max_rows_ = max_rows;
  const unsigned size = std::bit_ceil(unsigned(std::max(state_.shape.experts, kFewestRouted)));
  stream.launch(
      fmt::format("route_{}", size), {ceil_div(max_rows, kRouteRows), 32 * kRouteRows},
      RouteParams{state_, static_cast<const float*>(logits.data), logits.stride, routing});
}

void Experts::dispatch(Stream& stream, const Matrix& in, const Matrix& routed) {
  auto* list = reinterpret_cast<Span*>(span_list_.get());
  spans_ = plan_spans(state_.shape.experts, max_rows_ * state_.shape.top_k, unfolds_);
  spans_.list = list;
  spans_.counts = &counters()->spans;
  stream.launch(fmt::format("dispatch_{}", name_of(in.dtype)), {max_rows_, threads_for_row(in)},
                DispatchParams{state_, in.data, routed.data, codes_of(routed), in.stride, in.cols,
                               spans_.rows, list, &counters()->spans, &counters()->load});
}

// The first product lets no kernel start before it has waited for the spans.
void Experts::multiply(Stream& stream, const PackedLinear& weight, const Matrix& in,
                       const Matrix& out) {
  launch_gemm(stream, {weight, in, out, &counters()->spans.end_row,
                       routed_rows(state_.shape, max_rows_), spans_});
  spans_.are_settled = true;
}

void Experts::combine(Stream& stream, const Matrix& routed, const Matrix& residual) const {
  stream.launch(fmt::format("combine_{}", name_of(routed.dtype)), {max_rows_, kCombineThreads},
                CombineParams{state_, routed.data, residual.data, residual.stride, residual.cols});
}

void Experts::end_step(Stream& stream) {
  constexpr size_t kBytes = sizeof(ExpertLoad);
  stream.copy({loads_.get() + ended_++ % kStepsInFlight * kBytes, kBytes, &counters()->load, kBytes,
               kBytes, 1});
}

void Experts::read_step() {
  load_ = reinterpret_cast<const ExpertLoad*>(loads_.get())[read_++ % kStepsInFlight];
}

}  // namespace warploom::cuda
