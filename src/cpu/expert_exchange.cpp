#include "cpu/expert_exchange.h"

#include <span>
#include <utility>

#include "cpu/collectives.h"

namespace warploom::cpu {

ExpertExchange::ExpertExchange(const BackendOptions& options, const Kernels& kernels,
                               Matrices& matrices, Router& router)
    : options_(options),
      group_(options.peers.experts),
      kernels_(kernels),
      matrices_(matrices),
      router_(router),
      places_(group_.size()) {}

Share ExpertExchange::experts_of(int member) const {
  return share_of(options_.experts.experts, group_.size(), member);
}

Share ExpertExchange::sent_rows(int member) const {
  const Share experts = experts_of(member);
  const int first = router_.first_rows()[experts.first];
  return {first, router_.first_rows()[experts.end()] - first};
}

const Matrix& ExpertExchange::shaped_like(Matrix& staging, const Matrix& like) {
  if (staging.cols != like.cols) {
    staging =
        matrices_.allocate(options_.limits.rows * options_.experts.top_k, like.cols, like.dtype);
  }
  return staging;
}

void ExpertExchange::dispatch(const Matrix& in, const Matrix& routed) {
  router_.dispatch(in, shaped_like(sent_, in));
  for (int member = 0; member < group_.size(); ++member) {
    const Share experts = experts_of(member);
    group_.send(member,
                pack_message(router_.first_rows().subspan(experts.first, experts.count + 1)));
    send_rows(group_, member, sent_, sent_rows(member));
  }

  std::vector<std::vector<int>> edges;  // [member][own expert + 1]: among the rows of its router.
  std::vector<Message> arrivals;
  for (int member = 0; member < group_.size(); ++member) {
    edges.push_back(MessageReader(group_.receive(member)).next<std::vector<int>>());
    arrivals.push_back(group_.receive(member));
    places_[member].clear();
  }
  expert_rows_.clear();
  for (int expert = 0, row = 0; expert < experts_of(group_.index()).count; ++expert) {
    const int first = row;
    for (int member = 0; member < group_.size(); ++member) {
      const std::vector<int>& edge = edges[member];
      const Share place = places_[member].emplace_back(Share{row, edge[expert + 1] - edge[expert]});
      copy_rows(rows_from(rows_in(arrivals[member], in), edge[expert] - edge[0]), routed, place);
      row = place.end();
    }
    expert_rows_.append(expert, {first, row});
  }
  for (int row = 0; routed.codes.data != nullptr && row < expert_rows_.rows(); ++row) {
    kernels_.quantize_row(routed, row);
  }
}

void ExpertExchange::combine(const Matrix& routed, const Matrix& residual) {
  for (int member = 0; member < group_.size(); ++member) {
    Message results;
    for (const Share place : places_[member]) append_rows(routed, place, results);
    group_.send(member, std::move(results));
  }
  shaped_like(returned_, routed);
  for (int member = 0; member < group_.size(); ++member) {
    receive_rows(group_, member, returned_, sent_rows(member));
  }
  router_.combine(returned_, residual);
}

}  // namespace warploom::cpu
