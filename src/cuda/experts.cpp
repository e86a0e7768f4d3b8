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

Experts::Experts(Stream& stream, const BackendOptions& options)
    : replicas_(options.peers.replicas()),
      counters_(allocate_device(sizeof(Counters))),
      choices_(allocate_device(sizeof(Choice) * options.limits.rows * options.experts.top_k)),
      span_list_(allocate_device(
          sizeof(Span) * (options.experts.experts + replicas_ * options.limits.rows *
                                                        options.experts.top_k / kShortestSpan))),
      state_{nullptr, options.experts, reinterpret_cast<Choice*>(choices_.get()), counters()->rows},
      loads_(allocate_pinned(kStepsInFlight * sizeof(ExpertLoad))) {
  stream.clear(counters_.get(), sizeof(Counters));
  if (options.peers.experts.size() == 1) return;
  state_.parts = options.peers.tensor.size();
  state_.part = options.peers.tensor.index();
}

void Experts::expect(const PackedLinear& weight) {
  unfolds_ = unfolds_ || weight.quantization == Quantization::kMxFloat4;
}

void Experts::route(Stream& stream, RowCount rows, const Routing& routing, const Matrix& logits) {
  state_.rows = rows.on_device;
  max_rows_ = rows.most;
  const unsigned size = std::bit_ceil(unsigned(std::max(state_.shape.experts, kFewestRouted)));
  stream.launch(
      fmt::format("route_{}", size), {ceil_div(own_rows(), kRouteRows), 32 * kRouteRows},
      RouteParams{state_, static_cast<const float*>(logits.data), logits.stride, routing});
}

// Other replicas may have far more rows than this one's graph, so with them spans are never short.
Spans Experts::plan_own_spans() const {
  constexpr int kRowsFromOthers = 32;  // For each expert.
  const auto [all, top_k] = state_.shape;
  const int experts = holders_ != nullptr ? share_of(all, holders_->group()).count : all;
  const int choices = own_rows() * top_k;
  return plan_spans(experts, replicas_ > 1 ? std::max(choices, kRowsFromOthers * experts) : choices,
                    unfolds_);
}

std::vector<Matrix> Experts::of_holders(const Matrix& own) const {
  return holders_ != nullptr ? holders_->gather_on_host(own) : std::vector{own};
}

void Experts::dispatch(Stream& stream, const Matrix& in, const Matrix& routed) {
  auto* spans = reinterpret_cast<Span*>(span_list_.get());
  spans_ = plan_own_spans();
  spans_.list = spans;
  spans_.counts = &counters()->spans;
  const SpanList list{spans_.rows, spans, &counters()->spans, &counters()->load};
  DispatchParams params{state_, in.data, in.stride, in.cols, false, list};
  for (const Matrix& out : of_holders(routed)) {
    params.out[params.holders++] = {out.data, codes_of(out)};
    params.by_rows = params.by_rows || out.codes.scaling == Scaling::kRows;
  }
  if (holders_ != nullptr) {
    params.first_rows = counters()->first_rows;
    stream.launch("place_rows", {1, 32 * params.holders},
                  PlaceRowsParams{state_, holders_->links(), list, counters()->first_rows});
  }
  stream.launch(fmt::format("dispatch_{}", name_of(in.dtype)), {own_rows(), threads_for_row(in)},
                params);
  if (holders_ != nullptr) holders_->meet(stream);
}

// The first product lets no kernel start before it has waited for the spans.
void Experts::multiply(Stream& stream, const PackedLinear& weight, const Matrix& in,
                       const Matrix& out) {
  const int most = replicas_ > 1 ? in.rows : routed_rows(state_.shape, max_rows_);
  launch_gemm(stream, {weight, in, out, &counters()->spans.end_row, most, spans_});
  spans_.are_settled = true;
}

void Experts::combine(Stream& stream, const Matrix& routed, const Matrix& residual,
                      bool adds) const {
  CombineParams params{state_, residual.data, residual.stride, residual.cols, adds};
  std::ranges::transform(of_holders(routed), params.routed, &Matrix::data);
  if (holders_ != nullptr) holders_->meet(stream);
  const int threads = std::min(round_up(ceil_div(residual.cols, 8), 32), kMostCombineThreads);
  stream.launch(fmt::format("combine_{}", name_of(routed.dtype)), {own_rows(), threads}, params);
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
