// Dispatch and combine, with DeepEP's layouts. Its throughput mode is the low-latency one with a
// single expert on each rank, which a token chooses if it has any of that rank's.
//
// Each sends and then arrives at a meeting, which the binding has the ranks await.
#include <algorithm>

#include "cuda/experts.h"
#include "cuda/gpu.h"
#include "cuda/matrices.h"
#include "cuda/ops/arena.h"
#include "cuda/ops/operations.h"

namespace warploom::cuda::ops {
namespace {

constexpr int kChoiceWords = sizeof(Choice) / sizeof(int32_t);

RoutingState state_of(Call& call) {
  call.set_size("choice", kChoiceWords);
  const Tensor choices = call.tensor("choices", {Element::kInt32}, {"T", "slots", "choice"});
  return {.shape = {0, call.size("slots")},
          .choices = static_cast<Choice*>(choices.data),
          .fixed_rows = call.size("T")};
}

int32_t* words_of(Call& call, std::string_view name, const Dimensions& dimensions) {
  return static_cast<int32_t*>(call.tensor(name, {Element::kInt32}, dimensions).data);
}

}  // namespace

void dispatch(Call& call) {
  const Arena arena(call);
  const Tensor x = call.tensor("x", kHalves, {"T", "H"});
  call.require_multiple("H", call.has("routed_scales") ? kFloat8Block : 8);
  const Matrix in = x.dense_matrix();
  threads_for_row(in);
  const Tensor indices = call.tensor("topk_idx", kIntegers, {"T", "K"});
  call.require_from_one("K", kMaxTopK);
  const ExpertsShape given{call.integer("num_experts", 1, kMaxExperts), call.size("K")};
  const int most_tokens = call.integer("max_tokens", std::max(in.rows, 1), kMaxRows);
  const bool by_ranks = call.integer("by_ranks", 0, 1) == 1;
  Matrix routed = call.tensor("routed", kHalvesOrCodes, {"L", "room", "H"}).matrix();
  if (const auto scales = call.optional("routed_scales", {Element::kFloat32}, {"blocks", "rows"})) {
    routed.codes = {Quantization::kFloat8, Scaling::kBlocks, routed.data,
                    static_cast<float*>(scales->data)};
  }
  SendWordsParams words{state_of(call), words_of(call, "words", {"T", "W"}), call.size("W"),
                        arena.ranks(), arena.rank()};
  int32_t* routed_words = words_of(call, "routed_words", {"L", "room", "1 + W"});
  int32_t* held_counts = words_of(call, "held_counts", {"L"});

  RoutingState state = words;
  state.shape.experts = by_ranks ? arena.ranks() : given.experts;
  state.counts = call.scratch<int32_t>(state.shape.experts);
  DispatchParams params{state};
  auto* first_rows = call.scratch<int32_t>(state.shape.experts);
  params.first_rows = first_rows;
  params.holders = arena.ranks();
  for (int member = 0; member < arena.ranks(); ++member) {
    RoutedRows& out = params.out[member] = {arena.there(member, routed.data), codes_of(routed)};
    words.to[member] = arena.there(member, routed_words);
    if (out.codes.data == nullptr) continue;
    out.codes.data = arena.there(member, out.codes.data);
    out.codes.scales = arena.there(member, out.codes.scales);
  }

  Stream& stream = call.stream();
  stream.launch("take_choices", {1, kOpsThreads},
                TakeChoicesParams{state, table_of(indices), given, by_ranks, most_tokens});
  PlaceRowsParams places{state, arena.links(), first_rows};
  places.expert_room = call.size("room");
  places.held_counts = held_counts;
  for (const int size : {most_tokens, given.experts, given.top_k, in.cols, words.width}) {
    places.sizes = static_cast<int32_t>(mix_bits(places.sizes + size));
  }
  stream.launch("place_rows", {1, 32 * arena.ranks()}, places);
  if (in.rows > 0) {
    launch_dispatch(stream, in.rows, in, params);
    const int threads = in.rows * state.shape.top_k * (1 + words.width);
    stream.launch("send_words", {ceil_div(threads, kSendThreads), kSendThreads}, words);
  }
  arena.arrive();
}

void send_back(Call& call) {
  const Arena arena(call);
  SendBackParams params{state_of(call)};
  params.held_counts = words_of(call, "held_counts", {"L"});
  const Tensor origins = call.tensor("origins", {Element::kInt32}, {"L", "rows"});
  const Tensor x = call.tensor("x", kHalves, {"L", "rows", "H"});
  call.require_multiple("H", 8);
  params.routed = x.dense_matrix().data;
  params.row_words = call.size("H") / 8;
  params.experts = call.size("L");
  params.expert_room = call.size("rows");
  params.origins = static_cast<const int32_t*>(origins.data);
  params.origin_stride = static_cast<int32_t>(origins.strides[1]);
  params.members = arena.ranks();
  void* inbox = call.tensor("inbox", {x.element}, {"choices", "H"}).data;
  params.inbox_rows = call.size("choices");
  for (int member = 0; member < arena.ranks(); ++member) {
    params.to[member] = arena.there(member, inbox);
  }
  const std::optional<Tensor> weights = call.optional("topk_weights", kFloats, {"T", "slots"});
  params.weights = weights ? table_of(*weights) : ChoiceTable{{.constant = 1}};

  arena.meet();
  const int blocks = round_up(8 * Gpu::use().multiprocessors(), params.experts);
  call.stream().launch("send_back", {blocks, kSendThreads}, params);
  arena.arrive();
}

void combine(Call& call) {
  CombineParams params{state_of(call)};
  const Tensor inbox = call.tensor("inbox", kHalves, {"choices", "H"});
  params.routed[0] = inbox.data;
  const Matrix out = call.tensor("out", {inbox.element}, {"T", "H"}).dense_matrix();
  if (out.rows > 0) launch_combine(call.stream(), out.rows, out, params);
}

}  // namespace warploom::cuda::ops
