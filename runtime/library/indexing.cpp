// Scatters, sorts and running sums.

#include <ATen/ops/cumsum.h>
#include <ATen/ops/scatter.h>
#include <ATen/ops/scatter_add.h>
#include <ATen/ops/scatter_reduce.h>
#include <ATen/ops/sort.h>
#include <ATen/ops/topk.h>

#include "runtime/library/family.h"

namespace torch_ort::runtime::library {
namespace {

using namespace graph;

Tensors scatter(Call& call) {
  const Tensors& x = call.operands;
  const int64_t axis = call.node.attribute<int64_t>("axis");
  if (call.node.find("reduction") == nullptr) {
    return {at::scatter_out(call.result, x[0], axis, x[1], x[2])};
  }
  const std::string& reduction = call.node.attribute<std::string>("reduction");
  if (reduction == "add") return {at::scatter_add_out(call.result, x[0], axis, x[1], x[2])};
  return {at::scatter_reduce_out(call.result, x[0], axis, x[1], x[2],
                                 reduction == "mul" ? "prod" : "a" + reduction)};
}

Tensors top_k(Call& call) {
  const at::Tensor& x = call.operands[0];
  const int64_t axis = call.node.attribute<int64_t>("axis");
  const int64_t count = call.sizes[axis];
  const bool largest = call.node.attribute<int64_t>("largest") != 0;
  return {std::get<1>(count == x.size(axis) ? at::sort(x, /*stable=*/true, axis, largest)
                                            : at::topk(x, count, axis, largest))};
}

Tensors running_sum(Call& call) {
  constexpr int64_t kLongRun = 1 << 14;
  const at::Tensor& x = call.operands[0];
  const int64_t axis = call.node.attribute<int64_t>("axis");
  // Along any axis but the last, CUDA's kernel has one thread add each run in order, in float32.
  if (x.is_cuda() && x.scalar_type() == at::kFloat && axis + 1 != x.dim() &&
      x.size(axis) > kLongRun && x.size(axis) != x.numel()) {
    return {at::cumsum(x.transpose(axis, -1), -1, at::kDouble).transpose(axis, -1)};
  }
  return {at::cumsum_out(call.result, x, axis)};
}

}  // namespace

Family indexing() {
  return {
      {{.op = Op::ScatterElements}, scatter},
      {{.op = Op::TopK, .allocates_result = true}, top_k},
      {{.op = Op::CumSum}, running_sum},
  };
}

}  // namespace torch_ort::runtime::library
