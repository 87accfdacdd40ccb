// Products of matrices.

#include <ATen/TensorOperators.h>
#include <ATen/ops/_addmm_activation.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/_int_mm.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/_weight_int4pack_mm.h>
#include <ATen/ops/_weight_int4pack_mm_for_cpu.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/mm.h>

#include "runtime/aten/types.h"
#include "runtime/graph/products.h"
#include "runtime/graph/size_queries.h"
#include "runtime/library/family.h"
#include "runtime/plan/epilogues.h"

namespace torch_ort::runtime::library {
namespace {

using namespace graph;

Dim flops(const Graph& graph, const Node& node) {
  return 2 * numel(node.type) * graph[node.inputs[0]].type.shape.back();
}

Tensors product(Call& call) {
  const Tensors& x = call.operands;
  const at::ScalarType dtype = call.result.scalar_type();
  // Only on a GPU can ATen give a product of half types in float32.
  if (x[0].scalar_type() == dtype || x[0].is_cpu()) {
    return {at::matmul_out(call.result, x[0].to(dtype), x[1].to(dtype))};
  }
  return {x[0].dim() == 2 ? at::mm_out(call.result, x[0], x[1], dtype)
                          : at::bmm_out(call.result, x[0], x[1], dtype)};
}

Tensors product_with_bias(Call& call) {
  const Tensors& x = call.operands;
  if (!plan::has_epilogue(call.node)) return {at::addmm_out(call.result, x[2], x[0], x[1])};
  const bool is_gelu = call.node.attribute<std::string>(plan::kEpilogue) == "Gelu";
  // On the CPU, that op has the exact GELU, and on a GPU the one with tanh.
  if (is_gelu && x[0].is_cpu()) {
    return {at::gelu_(at::addmm_out(call.result, x[2], x[0], x[1]), "tanh")};
  }
  return {at::_addmm_activation_out(call.result, x[2], x[0], x[1], 1, 1, is_gelu)};
}

Tensors integer_product(Call& call) {
  // cuBLAS takes int8 only with the inner axis contiguous in both. The CPU takes any dense matrix.
  const at::Tensor& weight = call.operands[1];
  const bool fits = weight.is_cpu() && weight.is_non_overlapping_and_dense() &&
                    weight.size(0) > 1 && weight.size(1) > 1;
  const at::Tensor columns = fits ? weight : with_aligned_rows(weight.t()).t();
  return {at::_int_mm(with_aligned_rows(call.operands[0]), columns)};
}

// ATen has a kernel for this layout (graph/products.h) only on a GPU.
at::Tensor int4_product_on_cpu(const at::Tensor& x, const at::Tensor& packed,
                               const at::Tensor& scales) {
  const at::Tensor shifts = at::arange(0, 32, 4, at::kInt).view({2, 1, 4}).permute({2, 1, 0});
  const at::Tensor words = packed.unflatten(2, {8, 4, 1}).permute({0, 2, 1, 5, 3, 4}).unsqueeze(4);
  const at::Tensor groups = (words.bitwise_right_shift(shifts).bitwise_and(15) - 8)
                                .reshape({scales.size(1), scales.size(0), -1});
  const Tensors factors = scales.transpose(0, 1).to(at::kFloat).chunk(2, 2);
  return x.mm((groups * factors[0] + factors[1]).flatten(1).to(x.scalar_type()).t());
}

at::Tensor dense(const at::Tensor& x) { return with_aligned_rows(x.flatten()).view_as(x); }

Tensors int4_product(Call& call) {
  const Tensors& x = call.operands;
  const int64_t group = call.node.attribute<int64_t>("group");
  if (call.node.attribute<int64_t>("block") != 0) {
    return {at::_weight_int4pack_mm_for_cpu(x[0].contiguous(), x[1].contiguous(), group,
                                            x[2].contiguous())};
  }
  if (x[0].is_cpu()) return {int4_product_on_cpu(x[0], x[1], x[2])};
  return {at::_weight_int4pack_mm(dense(x[0]), dense(x[1]), group, dense(x[2]))};
}

// The CPU's kernel unpacks the weight again for every four rows.
bool takes_int4_product(const Node& node, Hardware hardware) {
  constexpr int64_t kMostRows = 64;
  if (node.attribute<int64_t>("block") == 0) return !hardware.is_cpu;
  return hardware.is_cpu && always_at_most(node.type.shape[0], kMostRows);
}

// cuBLAS wants the inner axis contiguous in both, and every operand aligned to 16 bytes.
Tensors scaled_product(Call& call) {
  const auto packed = [](const at::Tensor& x) {
    const bool fits = x.is_contiguous() && x.storage_offset() * x.element_size() % 16 == 0;
    return fits ? x : x.clone(at::MemoryFormat::Contiguous);
  };
  const Tensors& x = call.operands;
  return {at::_scaled_mm(packed(x[0]), packed(x[1].t()).t(), packed(x[2]), packed(x[3]),
                         x.size() > 4 ? std::optional(packed(x[4])) : std::nullopt, std::nullopt,
                         scalar_type(call.node.type.dtype),
                         call.node.attribute<int64_t>("sums_roughly") != 0)};
}

bool takes_scaled_product(const Graph& graph, const Node& node, Hardware hardware) {
  const auto type = [&](size_t index) { return graph[node.inputs[index]].type; };
  const DType dtype = node.type.dtype;
  const bool scales_rows = numel(type(2)) != 1 || numel(type(3)) != 1;
  if (scales_rows && (hardware.capability < 90 || dtype != DType::BFloat16)) return false;
  if (node.inputs.size() > 4 && (type(4).dtype != dtype || !is_half(dtype))) return false;
  return !hardware.is_gpu_before(89) && type(1).dtype == DType::Float8E4M3 &&
         always_divides(16, type(1).shape[0]) && always_divides(16, type(1).shape[1]);
}

// The axis that the groups divide must not be the contiguous one. ATen's kernel would then want
// each group aligned, and check that on the GPU, where a failure ends the context.
Tensors grouped_product(Call& call) {
  const auto laid_out = [](const at::Tensor& x, bool by_columns) {
    const at::Tensor rows = by_columns ? x.mT() : x;
    // ATen refuses rows that overlap, as those of an expanded gradient do.
    const at::Tensor result = with_aligned_rows(
        rows.stride(-2) < rows.size(-1) ? rows.clone(at::MemoryFormat::Contiguous) : rows);
    return by_columns ? result.mT() : result;
  };
  const Tensors& x = call.operands;
  const bool divides_inner = x[1].dim() == 2;
  const bool is_by_columns = !divides_inner && x[1].stride(-2) == 1 && x[1].size(-2) > 1;
  return {at::_grouped_mm(laid_out(x[0], divides_inner), laid_out(x[1], is_by_columns),
                          x[2].contiguous())};
}

Dim grouped_flops(const Graph& graph, const Node& node) {
  return 2 * numel(graph[node.inputs[0]].type) * node.type.shape.back();
}

using Accepts = bool (*)(const Shape& a, const Shape& b);

// A node that the library does not take is inlined.
plan::LibraryOp taking(Op op, Accepts accepts) {
  return {.op = op,
          .allocates_result = true,
          .flops = flops,
          .accept = [accepts](const Graph& graph, const Node& node, bool /*has_extras*/) {
            const bool takes =
                accepts(graph[node.inputs[0]].type.shape, graph[node.inputs[1]].type.shape);
            return takes ? std::optional(Attributes{}) : std::nullopt;
          }};
}

// All but one of ATen's kernels for groups read their ends on the host.
std::optional<Attributes> accept_groups(const Graph& graph, const Node& node, Hardware hardware) {
  if (has_few_rows_per_group(graph[node.inputs[0]].type.shape, graph[node.inputs[1]].type.shape)) {
    return std::nullopt;
  }
  if (hardware.is_sm90_or_sm100() && node.type.dtype == DType::BFloat16) return Attributes{};
  return Attributes{{plan::kNeedsHost, int64_t{1}}};
}

}  // namespace

Family products(Hardware hardware) {
  Family family{
      {{.op = Op::MatMul, .flops = flops}, product},
      {{.op = Op::Gemm, .flops = flops}, product_with_bias},
      {hardware.is_cpu ? plan::LibraryOp{.op = Op::IntMatMul, .flops = flops}
                       : taking(Op::IntMatMul,
                                [](const Shape& a, const Shape& b) {
                                  return a[0] > 16 && always_divides(8, a[1]) &&
                                         always_divides(8, b[1]);
                                }),
       integer_product},
  };
  const auto accept_scaled = [hardware](const Graph& graph, const Node& node, bool /*extras*/) {
    return takes_scaled_product(graph, node, hardware) ? std::optional(Attributes{}) : std::nullopt;
  };
  family.push_back(
      {{.op = Op::ScaledMatMul, .allocates_result = true, .flops = flops, .accept = accept_scaled},
       scaled_product});
  if (hardware.is_gpu_before(80)) return family;
  const auto accept_int4 = [hardware](const Graph& /*graph*/, const Node& node, bool /*extras*/) {
    return takes_int4_product(node, hardware) ? std::optional(Attributes{}) : std::nullopt;
  };
  family.push_back(
      {{.op = Op::Int4MatMul, .allocates_result = true, .flops = flops, .accept = accept_int4},
       int4_product});
  const auto accept = [hardware](const Graph& graph, const Node& node, bool /*extras*/) {
    return accept_groups(graph, node, hardware);
  };
  family.push_back({{.op = Op::GroupedMatMul,
                     .allocates_result = true,
                     .flops = grouped_flops,
                     .accept = accept},
                    grouped_product});
  return family;
}

}  // namespace torch_ort::runtime::library
