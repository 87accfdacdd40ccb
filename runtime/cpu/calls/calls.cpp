#include "runtime/cpu/calls/calls.h"

#include <ATen/Version.h>
#include <ATen/cpu/Utils.h>

#include <algorithm>

#include "runtime/cpu/calls/attention.h"
#include "runtime/cpu/calls/bags.h"
#include "runtime/cpu/calls/contraction.h"
#include "runtime/cpu/calls/convolutions.h"
#include "runtime/cpu/calls/panels.h"
#include "runtime/cpu/calls/quantized.h"
#include "runtime/cpu/calls/recurrences.h"
#include "runtime/cpu/calls/scatters.h"
#include "runtime/cpu/calls/sorting.h"
#include "runtime/cpu/calls/windows.h"
#include "runtime/cpu/kernels/step.h"
#include "runtime/graph/recurrence.h"
#include "runtime/plan/own_products.h"

namespace torch_ort::runtime::cpu {
namespace {

using graph::Op;

using Function = void (*)(const graph::Node& node, Arrays arrays);

// An axis that only one operand has counts among the rows or the columns.
void multiply(const graph::Node& node, Arrays arrays) {
  const bool is_packed = node.find(plan::kPacked) != nullptr;
  const auto& [a, c] = std::tie(arrays[0], arrays[2]);
  const Array b = is_packed ? Array{arrays[1].data} : arrays[1];
  const auto stride = [](const Array& x, int64_t from_end) {
    const int64_t axis = x.rank() - from_end;
    return axis < 0 || x.sizes[axis] == 1 ? 0 : x.strides[axis];
  };
  Contraction product{.a = a.data, .b = b.data, .c = c.data, .is_packed = is_packed};
  for (int64_t i = c.rank(); i > 2; --i) {
    const Loop loop{c.sizes.end()[-i], stride(a, i), stride(b, i), stride(c, i)};
    if (loop.b == 0) {
      product.rows.push_back(loop);
    } else {
      (loop.a == 0 ? product.columns : product.batch).push_back(loop);
    }
  }
  product.rows.push_back({c.sizes.end()[-2], stride(a, 2), 0, stride(c, 2)});
  product.columns.push_back({c.sizes.back(), 0, stride(b, 1), stride(c, 1)});
  product.depth.push_back({a.sizes.back(), stride(a, 1), stride(b, 2), 0});
  contract(std::move(product));
}

bool pads_heavily(const plan::LibraryCall& call) {
  const graph::Node& node = call.node;
  switch (node.op) {
    case Op::Conv: return plan::pads_heavily(node, call.operands[0].type.shape);
    case Op::ConvGradInput: return plan::pads_heavily(node, node.type.shape);
    case Op::ConvGradWeight: return plan::pads_heavily(node, call.operands[1].type.shape);
    default: return false;
  }
}

Function function_for(const plan::LibraryCall& call) {
  const graph::DType dtype = call.node.type.dtype;
  const bool is_float = dtype == graph::DType::Float32;
  switch (call.node.op) {
    case Op::ScatterElements: return is_plain_scatter(call.node) ? scatter : nullptr;
    case Op::TopK: return is_whole_sort(call) ? sort : nullptr;
    case Op::Panels: return pack_weight;
    case Op::IntMatMul: return multiply;
    case Op::IntConv: return convolve;
    case Op::QuantizedMatMul: return multiply_quantized;
    default: break;
  }
  if (!multiplies_in(dtype) || pads_heavily(call)) return nullptr;
  switch (call.node.op) {
    case Op::MatMul: return multiply;
    case Op::Conv: return convolve;
    case Op::ConvGradInput: return convolve_for_input;
    case Op::ConvGradWeight: return convolve_for_weight;
    case Op::MaxPoolWithIndices: return call.results.size() == 1 ? pool_maxima : nullptr;
    case Op::Recurrence: return is_float ? recur : nullptr;
    case Op::RecurrenceGrad: return is_float && has_gates(call.node) ? recur_backward : nullptr;
    case Op::Attention: return attend;
    case Op::AttentionGrad: return attend_backward;
    case Op::BagSums: return sum_bags;
    default: return nullptr;
  }
}

size_t most_results(Op op) {
  switch (op) {
    case Op::Attention:
    case Op::Recurrence: return 2;
    case Op::AttentionGrad: return 3;
    case Op::RecurrenceGrad: return 6;
    default: return 1;
  }
}

class OwnCall final : public Step {
 public:
  OwnCall(const plan::LibraryCall& call, Function function)
      : node_(call.node), views_(call.operands.begin(), call.operands.end()), function_(function) {
    views_.resize(views_.size() + most_results(node_.op));
    for (const auto& [index, view] : call.results) views_[call.operands.size() + index] = view;
  }

  std::string_view name() const override { return name_of(node_.op); }
  size_t bytes_held() const override { return graph::bytes_held(node_) * (1 + views_.size()); }

  void run(std::span<const int64_t> sizes, std::span<const int64_t> addresses) const override {
    c10::SmallVector<Array, 3> arrays;
    for (const auto& view : views_) {
      Array& array = arrays.emplace_back();
      if (!view) continue;
      const auto& [type, placement] = *view;
      // NOLINTNEXTLINE(*-no-int-to-ptr)
      array.data = {reinterpret_cast<void*>(addresses[placement.buffer]), type.dtype};
      array.data += placement.offset.evaluate(sizes);
      for (size_t axis = 0; axis < type.shape.size(); ++axis) {
        array.sizes.push_back(type.shape[axis].evaluate(sizes));
        array.strides.push_back(placement.strides[axis].evaluate(sizes));
      }
    }
    function_(node_, arrays);
  }

 private:
  graph::Node node_;
  std::vector<std::optional<plan::TensorView>> views_;
  Function function_;
};

}  // namespace

// oneDNN is several times faster than our loops where the processor has AMX for the type.
bool multiplies_in(graph::DType dtype) {
  if (!is_half(dtype)) return dtype == graph::DType::Float32;
  static const auto features = at::cpu::get_cpu_capabilities();
  const auto has = [&](const char* name) {
    return at::get_cpu_capability() == "AVX512" && features.at(name).toBool();
  };
  static const bool has_bfloat16 = has("amx_bf16");
  static const bool has_float16 = has("amx_fp16");
  return !(dtype == graph::DType::BFloat16 ? has_bfloat16 : has_float16);
}

std::vector<plan::LibraryOp> own_ops() {
  const auto convolution_flops = [](const graph::Graph& graph, const graph::Node& node) {
    const graph::Shape& weight = graph[node.inputs[1]].type.shape;
    const bool is_packed = weight.size() > node.type.shape.size();
    return 2 * numel(node.type) * product(std::span(weight).subspan(1)) /
           (is_packed ? Panels::width() : 1);
  };
  return {sums_of_bags(),
          quantized_product(),
          {.op = Op::Panels},
          {.op = Op::IntConv,
           .layout = plan::LibraryOp::Layout::ChannelsLast,
           .flops = convolution_flops}};
}

std::unique_ptr<plan::Routine> adopt_few_queries(const plan::LibraryCall& call) {
  return std::make_unique<OwnCall>(call, attend_to_visible);
}

std::unique_ptr<plan::Routine> adopt(const plan::LibraryCall& call) {
  const Function function = function_for(call);
  if (function == nullptr) return nullptr;
  return std::make_unique<OwnCall>(call, function);
}

}  // namespace torch_ort::runtime::cpu
