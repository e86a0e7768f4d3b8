// Weights stored as integers. For a weight of N outputs and K inputs in G groups, a module has:
//
//   AWQ                 qweight [K, N/8]        scales [G, N]        qzeros [G, N/8]
//   GPTQ                qweight [K/8, N]        scales [G, N]        qzeros [G, N/8]
//   compressed-tensors  weight_packed [N, K/8]  weight_scale [N, G]  weight_zero_point [N/8, G]
//     in INT8           weight [N, K], or weight_packed [N, K/4]     weight_scale [N, 1] or [1]
//
// Words are I32, filled from their low bits. AWQ's hold the even outputs of eight, then the odd.
// `g_idx` or `weight_g_idx` [K] may give each input's group.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace warploom {

using FindTensor = std::function<const StoredTensor*(const std::string& name)>;

// Null unless the matrix is stored as integers.
const StoredTensor* integer_codes(const TensorSpec& tensor, const FindTensor& find);

// Of a whole tensor that has those codes. Both throw InputError for a missing part, another dtype
// or shape, or a group out of range.
MatrixSource stored_integer_matrix(const TensorSpec& tensor, const FindTensor& find,
                                   const PackingRules& rules);
// The tensors that it is made of, with a bias of zeros, which AutoGPTQ saves where the model has
// none. It also checks that every scale is finite.
std::vector<const StoredTensor*> integer_parts(const TensorSpec& tensor, const FindTensor& find,
                                               const PackingRules& rules);

}  // namespace warploom
