#include "runtime/cuda/kernel/attention.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "generated/device_sources.h"
#include "runtime/cuda/kernel/expressions.h"
#include "runtime/graph/size_queries.h"
#include "runtime/plan/few_queries.h"

namespace torch_ort::runtime::cuda {
namespace {

using namespace graph;
using plan::kFeaturesPerThread;
using plan::TensorView;

constexpr int64_t kWarpThreads = 32;

bool has_aligned_features(const TensorView& view) {
  const Shape& strides = view.placement.strides;
  for (size_t axis = 0; axis + 1 < strides.size(); ++axis) {
    if (view.type.shape[axis] != 1 && !always_divides(kFeaturesPerThread, strides[axis]))
      return false;
  }
  return strides.back() == 1 && always_divides(kFeaturesPerThread, view.placement.offset);
}

// The words of a `Tensor` in that kernel.
void describe(const TensorView& view, std::vector<Word>& words) {
  const auto& [buffer, strides, offset] = view.placement;
  words.push_back({buffer, offset * info(view.type.dtype).bytes});
  for (const Dim& stride : plan::broadcast_strides(view.type.shape, strides, 4)) {
    words.push_back({{}, stride});
  }
}

}  // namespace

KernelCode print_attention(const plan::LibraryCall& call) {
  constexpr int64_t kMostThreads = 512;
  constexpr int64_t kKeysPerTurn = 4;
  const Node& node = call.node;
  const std::vector<TensorView>& operands = call.operands;
  const Shape& query = operands[0].type.shape;
  const Shape& key = operands[1].type.shape;
  const int64_t features = query[3].number();
  const double scale = node.find("scale") != nullptr ? node.attribute<double>("scale")
                                                     : 1 / std::sqrt(static_cast<double>(features));
  const auto team =
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(features / kFeaturesPerThread)));
  KernelCode code;
  // Without a mask, its place is filled by the values, and is not read.
  code.source = fmt::format(
      "using Element = {};\nusing Mask = {};\n"
      "constexpr int kThreads = {}, kTeam = {}, kLanes = {}, kFeatures = {}, kKeysPerTurn = {};\n"
      "constexpr bool kIsMasked = {}, kIsCausal = {}, kIsAligned = {};\n"
      "DEVICE float scale() {{ return {}; }}\n\n{}",
      memory_type(node.type.dtype), memory_type(operands.back().type.dtype), kMostThreads, team,
      kFeaturesPerThread, features, kKeysPerTurn, node.attribute<int64_t>("is_masked") != 0,
      node.attribute<int64_t>("is_causal") != 0,
      std::ranges::all_of(std::span(operands).first(3), has_aligned_features),
      literal(scale, DType::Float32), kAttention);
  code.name = kernel_name("attention", code.source);
  for (const TensorView& view :
       {operands[0], operands[1], operands[2], operands.back(), call.results.at(0)}) {
    describe(view, code.words);
  }
  for (const Dim& size : {query[1], query[2], key[2], query[1] / key[1]})
    code.words.push_back({{}, size});
  const Dim teams = min(max(power_of_two(divide_up(key[2], kKeysPerTurn)), kWarpThreads / team),
                        kMostThreads / team);
  code.grid = {query[0] * query[1] * query[2], team, teams,
               kMostThreads * kFeaturesPerThread * int64_t{sizeof(float)}};
  return code;
}

}  // namespace torch_ort::runtime::cuda
