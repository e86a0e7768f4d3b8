#include "cuda/experts.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "comm/gather.h"
#include "cuda/kernels/rows.h"
#include "cuda/matrices.h"
#include "cuda/transfers.h"

namespace warploom::cuda {
namespace {

constexpr int kShortestSpan = 8;
constexpr int kStepsInFlight = 2;

std::optional<Outbox::Size> outbox_size(const BackendOptions& options, int width) {
  const Peers& peers = options.peers;
  const Group& group = peers.sharing_layers();
  const int rows = options.limits.rows;
  if (group.size() == 1 || !group.is_local() || !options.overlaps(rows)) return std::nullopt;
  return Outbox::Size{group.size(), rows, width, options.experts.top_k,
                      routed_rows(options.experts, rows * peers.replicas())};
}

// For ReplicaRows, or 0 if there are none.
size_t stacked_row_bytes(const BackendOptions& options, int width) {
  if (options.peers.experts.is_local() || options.peers.replicas() == 1) return 0;
  return std::max(size_of(options.dtype) * round_up(width, kStrideMultiple),
                  sizeof(float) * round_up(options.experts.experts, kStrideMultiple));
}

}  // namespace

int routed_rows(ExpertsShape shape, int tokens) {
  return tokens * shape.top_k + (kSpanAlignment - 1) * shape.experts + kScaleSlack;
}

// While weights bound the time, a span has room for twice the mean, so that few are read twice.
// Two blocks share a weight, which spares L2, where that outweighs the last span's empty rows.
Spans plan_spans(int experts, int choices, bool unfolds) {
  const int mean = ceil_div(choices, experts);
  int rows = std::clamp(static_cast<int>(std::bit_ceil(2U * mean)), kShortestSpan, 64);
  if (mean > 48) rows = mean >= 512 && !unfolds ? 256 : 128;
  return {.rows = rows, .expected = std::max(std::min(experts, choices), ceil_div(choices, rows))};
}

void launch_dispatch(Stream& stream, int most_rows, const Matrix& in, DispatchParams params) {
  params.in = in.data;
  params.stride = in.stride;
  params.width = in.cols;
  params.by_rows = std::ranges::any_of(params.out, [](const auto& it) { return it.codes.by_rows; });
  stream.launch(fmt::format("dispatch_{}", name_of(in.dtype)), {most_rows, threads_for_row(in)},
                params);
}

void launch_combine(Stream& stream, int most_rows, const Matrix& to, CombineParams params) {
  params.residual = to.data;
  params.stride = to.stride;
  params.width = to.cols;
  stream.launch(fmt::format("combine_{}", name_of(to.dtype)),
                {most_rows * combine_blocks(to.cols), kCombineThreads}, params);
}

std::array<size_t, 3> Experts::allocations(const BackendOptions& options) {
  const auto [experts, top_k] = options.experts;
  const size_t choices = size_t{1} * options.peers.replicas() * options.limits.rows * top_k;
  return {sizeof(Counters), sizeof(Choice) * choices,
          sizeof(Span) * (experts + choices / kShortestSpan)};
}

Experts::Experts(Stream& stream, const BackendOptions& options)
    : options_(options),
      held_(share_of(options.experts.experts, options.peers.experts)),
      loads_(allocate_pinned(kStepsInFlight * sizeof(ExpertLoad))) {
  const auto [counters, choices, spans] = allocations(options);
  counters_ = allocate_device(counters);
  choices_ = allocate_device(choices);
  span_list_ = allocate_device(spans);
  stream.clear(counters_.get(), sizeof(Counters));
}

void Experts::expect(const PackedLinear& weight) {
  if (width_ == 0) width_ = weight.inputs;
  unfolds_ = unfolds_ || weight.quantization == Quantization::kMxFloat4;
}

size_t Experts::bytes_to_join(const BackendOptions& options, int width) {
  if (const size_t bytes = stacked_row_bytes(options, width))
    return ReplicaRows::bytes(options, bytes);
  const std::optional<Outbox::Size> size = outbox_size(options, width);
  return size ? Outbox::bytes(*size) : 0;
}

void Experts::join(Stream& stream, const PeerGroup* holders, const PeerGroup* tensor) {
  holders_ = holders;
  if (options_.peers.experts.size() == 1) tensor_ = tensor;
  if (const auto size = outbox_size(options_, width_)) outbox_.emplace(stream, *size);
  if (const size_t bytes = stacked_row_bytes(options_, width_))
    replicas_.emplace(stream, options_, bytes);
}

const PeerGroup* Experts::peers_for(RowCount rows) const {
  if (holders_ != nullptr) return holders_;
  return rows.overlaps ? tensor_ : nullptr;
}

int Experts::own_rows() const {
  return replicas_ ? state_.fixed_rows : ceil_div(rows_.most, state_.parts);
}

void Experts::route(Stream& stream, RowCount rows, const Routing& routing, const Matrix& logits) {
  rows_ = rows;
  awaits_combine_ = true;
  state_ = {rows.on_device, options_.experts, reinterpret_cast<Choice*>(choices_.get()),
            counters()->rows};
  const Matrix all = replicas_ ? replicas_->gather(stream, rows, logits) : logits;
  if (replicas_) {
    state_.rows = nullptr;
    state_.fixed_rows = all.rows;
  } else if (routes_own_rows(rows)) {
    state_.parts = options_.peers.tensor.size();
    state_.part = options_.peers.tensor.index();
  }
  const unsigned size = std::bit_ceil(unsigned(std::max(state_.shape.experts, kFewestRouted)));
  stream.launch(fmt::format("route_{}", size), {ceil_div(own_rows(), kRouteRows), 32 * kRouteRows},
                RouteParams{state_, static_cast<const float*>(all.data), all.stride, routing,
                            holders_ != nullptr ? Share{0, state_.shape.experts} : held_,
                            replicas_ ? replicas_->counts() : nullptr, rows.most});
}

// All replicas' graphs have the same rows.
Spans Experts::plan_own_spans() const {
  const Peers& peers = options_.peers;
  const int choices = rows_.most * peers.replicas() * state_.shape.top_k;
  return plan_spans(held_.count, ceil_div(choices, peers.experts.size()), unfolds_);
}

void Experts::dispatch(Stream& stream, const Matrix& in, const Matrix& routed) {
  auto* spans = reinterpret_cast<Span*>(span_list_.get());
  spans_ = plan_own_spans();
  spans_.list = spans;
  spans_.counts = &counters()->spans;
  DispatchParams params{state_};
  params.list = {spans_.rows, spans, &counters()->spans, &counters()->load};
  const auto rows_of = [](const Matrix& it) { return RoutedRows{it.data, codes_of(it)}; };
  const PeerGroup* peers = peers_for(rows_);
  if (peers == nullptr) {
    params.out[0] = rows_of(routed);
    return launch_dispatch(stream, own_rows(),
                           replicas_ ? replicas_->gather(stream, rows_, in) : in, params);
  }

  const Group& group = peers->group();
  params.first_rows = counters()->first_rows;
  params.holders = group.size();
  params.posts = posts();
  params.index = group.index();
  params.all_hold_all = holders_ == nullptr;
  const Matrix own = posts() ? outbox_.value().in_form_of(routed) : routed;
  const Manifest manifest = posts() ? outbox_.value().manifest() : Manifest{};
  const std::vector<Matrix> all = gather_from(group, own);
  std::ranges::transform(all, params.out, rows_of);
  std::ranges::copy(gather_from(group, manifest), params.manifests);
  stream.launch("place_rows", {1, 32 * group.size()},
                PlaceRowsParams{state_, peers->links(), counters()->first_rows, params.list,
                                params.all_hold_all, manifest.firsts});
  launch_dispatch(stream, own_rows(), in, params);
  peers->meet(stream);
  if (!posts()) return;
  gather_ = begin_gather(stream, peers->link(), &counters()->spans.end_row, routed, all, manifest);
}

// The first product lets no kernel start before it has waited for the spans.
void Experts::launch(Stream& stream, const Multiplication& product, const Transfer* transfer) {
  const std::optional<Transfer> gather = std::exchange(gather_, std::nullopt);
  if (gather && transfer != nullptr) launch_carry(stream, *gather);
  if (gather && transfer == nullptr) transfer = &*gather;
  const int most = routed_rows(state_.shape, rows_.most * options_.peers.replicas());
  launch_gemm(stream, {*product.weight, product.in, product.out, &counters()->spans.end_row, most,
                       spans_, transfer});
  spans_.are_settled = true;
}

void Experts::multiply(Stream& stream, const PackedLinear& weight, const Matrix& in,
                       const Matrix& out) {
  const Multiplication product{&weight, in, out};
  if (!scatters()) return launch(stream, product, nullptr);
  if (const auto before = std::exchange(waiting_, product)) launch(stream, *before, nullptr);
}

void Experts::combine(Stream& stream, const Matrix& routed, const Matrix& to, bool adds) {
  awaits_combine_ = false;
  CombineParams params{state_};
  params.routed[0] = routed.data;
  params.adds = adds && !replicas_;
  if (holders_ != nullptr) {
    std::ranges::copy(gather_from(holders_->group(), routed.data), params.routed);
    holders_->meet(stream);
  }
  launch_combine(stream, own_rows(), replicas_ ? replicas_->stacked(rows_, to) : to, params);
  if (replicas_) replicas_->give_back(stream, rows_, to, adds);
}

void Experts::scatter(Stream& stream, const Matrix& routed, const Transfer& scatter, bool adds) {
  awaits_combine_ = false;
  const Transfer sums = with_sums(scatter, routed, outbox_.value().manifest(), adds);
  launch(stream, std::exchange(waiting_, std::nullopt).value(), &sums);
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
