// Products that gather their rows or scatter their results, with Flux's layouts. The ranks have
// equal shares of the tokens. With `m_indices` and `scatter_index`, they are grouped.
#include <vector>

#include "cuda/ops/arena.h"
#include "cuda/ops/operands.h"
#include "cuda/ops/operations.h"
#include "cuda/transfers.h"

namespace warploom::cuda::ops {
namespace {

class LinkedProduct {
 public:
  explicit LinkedProduct(Call& call)
      : call_(call),
        is_grouped_(call.has("m_indices")),
        operands_(call, {"M"}, is_grouped_ ? Dimensions{"G"} : Dimensions{}) {
    call.require_multiple("M", 1);
    if (!is_grouped_) return;
    indices_ = call.tensor("m_indices", kIntegers, {"M"});
    places_ = call.tensor("scatter_index", kIntegers, {"T", "top_k"});
    weights_ = call.optional("topk_weights", kFloats, {"T", "top_k"});
    call.require_from_one("top_k", kMaxTopK);
  }

  bool is_grouped() const { return is_grouped_; }
  Operands& operands() { return operands_; }

  // Of one rank.
  int own_tokens(const Arena& arena) const {
    const std::string_view tokens = is_grouped_ ? "T" : "M";
    call_.require_multiple(tokens, arena.ranks());
    return call_.size(tokens) / arena.ranks();
  }

  // Token t is `scatter_index`'s row t, as long as `room` is a rank's share in a gather, and 0 in a
  // scatter.
  Manifest list_places(int room) const {
    if (!places_) return {};
    const int tokens = call_.size("T"), top_k = call_.size("top_k"), rows = call_.size("M");
    const Manifest manifest{call_.scratch<Placed>(size_t{1} * tokens * top_k),
                            call_.scratch<int32_t>(rows), room, top_k};
    call_.stream().fill(manifest.firsts, 0xff, sizeof(int32_t) * rows);
    call_.stream().launch("list_places", {ceil_div(tokens, kSendThreads), kSendThreads},
                          ListPlacesParams{manifest, tokens, rows, table_of(*places_),
                                           weights_ ? table_of(*weights_) : ChoiceTable{}});
    return manifest;
  }

  const int32_t* on_device(int count) const {
    Staging staging(call_);
    const int32_t* staged = staging.add_count(count);
    staging.launch();
    return staged;
  }

  void launch(const Matrix& out, const Transfer& transfer) {
    operands_.launch(out, {}, indices_ ? contiguous_spans(call_, *indices_) : Spans{}, &transfer);
  }

 private:
  Call& call_;
  bool is_grouped_;
  Operands operands_;
  std::optional<Tensor> indices_;
  std::optional<Tensor> places_;
  std::optional<Tensor> weights_;
};

}  // namespace

// Fills `a`, and the `gathered_scales` of which `a_scales` is a view, from the ranks' shards in
// their arenas. Unless it is grouped, both have the rank's own rows already.
void all_gather_gemm(Call& call) {
  const Arena arena(call);
  LinkedProduct product(call);
  const int own = product.own_tokens(arena);
  call.set_size("T / ranks", own);
  const auto matrices = [&](std::string_view all, std::string_view shard, std::string_view cols) {
    const Tensor to = call.tensor(
        all, {Element::kFloat32, Element::kFloat8, Element::kBFloat16, Element::kFloat16},
        {"M", cols});
    return std::pair{to.dense_matrix(), call.tensor(shard, {to.element}, {"T / ranks", cols}).data};
  };
  const auto values = matrices("a", "shard", "K");
  const auto scales =
      call.has("shard_scales") ? matrices("gathered_scales", "shard_scales", "floats") : values;
  const Matrix out = product.operands().result();

  const Manifest manifest = product.list_places(own);
  const int32_t* rows = product.on_device(out.rows);
  const auto gather = [&](const Matrix& to, void* shard) {
    const size_t shard_bytes = product.is_grouped() ? 0 : size_of(to.dtype) * to.stride * own;
    std::vector<Matrix> from(arena.ranks());
    for (int member = 0; member < arena.ranks(); ++member) {
      from[member].data = arena.there(member, static_cast<char*>(shard)) - shard_bytes * member;
    }
    return begin_gather(call.stream(), arena.link(), rows, to, from, manifest);
  };
  arena.meet();
  if (call.has("shard_scales")) launch_carry(call.stream(), std::apply(gather, scales));
  product.launch(out, std::apply(gather, values));
}

// `slots` is in the arena.
void gemm_reduce_scatter(Call& call) {
  const Arena arena(call);
  LinkedProduct product(call);
  const int own = product.own_tokens(arena);
  call.set_size("T / ranks", own);
  const Tensor room = call.tensor("slots", kHalves, {"ranks", "T / ranks", "N"});
  const Matrix sum = call.result("out", {room.element}, {"T / ranks", "N"});
  const auto scratch = [&](int rows) {
    return Matrix{call.allocate("", room.element, {rows, sum.cols}), sum.dtype, rows, sum.cols,
                  sum.cols};
  };
  const Matrix partial = scratch(own * arena.ranks());
  const Matrix results = product.is_grouped() ? scratch(call.size("M")) : partial;
  std::vector<Slots> slots(arena.ranks());
  for (int member = 0; member < arena.ranks(); ++member) {
    slots[member] = {arena.there(member, static_cast<std::byte*>(room.data)),
                     Slots::bytes_for_each(partial, arena.ranks())};
  }
  Transfer scatter = scatter_of(arena.link(), product.on_device(partial.rows), partial, slots);
  if (product.is_grouped()) scatter = with_sums(scatter, results, product.list_places(0), false);

  arena.meet();
  product.launch(results, scatter);
  arena.meet();
  const Slots& own_slots = slots[arena.rank()];
  std::vector<const void*> parts(arena.ranks());
  for (int member = 0; member < arena.ranks(); ++member) parts[member] = own_slots.of(member);
  parts[arena.rank()] = static_cast<std::byte*>(partial.data) + own_slots.bytes_each * arena.rank();
  launch_add_parts(call.stream(), parts, sum.dtype, own_slots.bytes_each, sum.data, false);
}

}  // namespace warploom::cuda::ops
