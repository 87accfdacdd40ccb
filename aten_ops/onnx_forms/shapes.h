#pragma once

// ONNX's own ops for views, indexing and the making of tensors.

#include "aten_ops/onnx_forms/form.h"

namespace torch_ort::aten_ops {

// ONNX Runtime lacks kernels for the other types, and the rules fold empty tensors away.
inline bool is_plain(const TensorType& type) {
  const bool is_common =
      info(type.dtype).bytes >= 4 || type.dtype == DType::Bool || type.dtype == DType::Float16;
  return is_common && !type.shape.empty() && numel(type) != 0;
}

// ONNX's Slice clamps its bounds and counts negative ones from the end, as PyTorch's does.
inline Formed clamped_slice(const Call& call, Value x, int64_t dim, const std::optional<Dim>& start,
                            const std::optional<Dim>& end, const Dim& step) {
  if (call.result().shape == x.shape()) return x;
  if (is_float8(x.dtype())) return {};
  const auto vector = [&](const Dim& size) { return size_vector(call.builder(), {size}); };
  const Dim last = end.value_or(std::numeric_limits<int64_t>::max());
  return onnx_op(
      "Slice",
      {x, vector(start.value_or(0)), vector(last), vector(wrap_axis(dim, x.rank())), vector(step)},
      call.result());
}

inline Formed gather_one(const Call& call, Value x, int64_t dim, const Dim& index) {
  if (!is_plain(x.type())) return {};
  return onnx_op("Gather", {x, call.builder().size(index)}, call.result(), {{"axis", dim}});
}

inline Values split_apart(const Call& call, Value x, int64_t dim) {
  if (call.results().size() < 2 || !std::ranges::all_of(call.results(), is_plain)) return {};
  Shape sizes;
  for (const TensorType& part : call.results())
    sizes.push_back(part.shape[wrap_axis(dim, x.rank())]);
  Builder& g = call.builder();
  return onnx_node(g, "Split", {x, size_vector(g, sizes)}, call.results(), {{"axis", dim}});
}

// `pad` is from the last axis backward.
inline Formed padded_with(const Call& call, Value x, Shape pad, Value value) {
  if (std::ranges::count(pad, Dim(0)) == std::ssize(pad)) return x;
  if (x.dtype() != DType::Float32 || !is_plain(x.type())) return {};
  // The rule is for cuts of known sizes, which Pad does not take in every combination.
  if (std::ranges::all_of(pad, &Dim::is_number) && std::ranges::min(to_ints(pad)) < 0) return {};
  pad.resize(2 * x.rank(), 0);
  Shape pads;
  for (const int64_t side : {0, 1}) {
    for (int64_t axis = x.rank() - 1; axis >= 0; --axis) pads.push_back(pad[2 * axis + side]);
  }
  return onnx_op("Pad", {x, size_vector(call.builder(), pads), cast(value, x.dtype())},
                 call.result());
}

// Positions are mostly counted, or taken from a buffer.
inline bool is_never_negative(const File& file, Value x) {
  const Node& node = x.node();
  const std::string_view op = runtime::exporting::op_type(node);
  if (const auto literal = literal_of(x)) return *literal >= 0;
  if (node.op == Op::Input) return file.has_no_negatives(x);
  if (node.op == Op::Size) return file.sizes.is_nonnegative(node.sizes[0][0]);
  if (node.op == Op::Add && node.type.dtype == DType::Int64)
    return is_never_negative(file, x.input(0)) && is_never_negative(file, x.input(1));
  const bool selects =
      kind_of(node.op) == OpKind::View || op == "Slice" || op.starts_with("Gather");
  return node.op == Op::Range || (selects && is_never_negative(file, x.input(0)));
}

// ONNX would count a negative index from the end, where these ops of PyTorch's raise.
inline Formed gather_from_start(const Call& call, const File& file, std::string op, Value x,
                                int64_t dim, Value index) {
  if (!is_plain(call.result()) || !is_plain(x.type())) return {};
  const int64_t rank = op == "Gather" ? x.rank() - 1 + index.rank() : index.rank();
  if (rank != std::ssize(call.result().shape)) return {};  // an index with no axes
  if (!is_never_negative(file, index)) index = where(index < 0, highest(index.dtype()), index);
  return onnx_op(std::move(op), {x, index}, call.result(), {{"axis", dim}});
}

inline Formed gather_at(const Call& call, Value x, const OptionalValues& indices) {
  Values given;
  int64_t axis = 0;
  for (const auto& index : indices) {
    if (index && info(index->dtype()).bytes < 4) return {};  // a mask
    if (index) given.push_back(*index);
    axis += static_cast<int64_t>(given.empty());
  }
  if (!is_plain(call.result())) return {};
  if (given.size() == 1) return onnx_op("Gather", {x, given[0]}, call.result(), {{"axis", axis}});
  if (given.size() != indices.size()) return {};
  const Shape& shape = call.result().shape;
  const Shape points(shape.begin(), shape.end() - (x.rank() - std::ssize(given)));
  for (Value& index : given)
    index = unsqueeze(expand(cast(index, DType::Int64), points), std::ssize(points));
  return onnx_op("GatherND", {x, concat(given, std::ssize(points))}, call.result());
}

// From opset 22 on, ONNX Runtime has no kernels for these.
inline Formed draw(const Call& call, const File& file, std::string op) {
  const DType dtype = call.result().dtype;
  if (file.opset >= 22 || (dtype != DType::Float32 && dtype != DType::Float64)) return {};
  return onnx_op(std::move(op), {full(call.builder(), call.result(), 0)}, call.result(),
                 {{"dtype", int64_t{info(dtype).onnx_code}},
                  {runtime::exporting::kSerial, int64_t{call.seed().id()}}});
}

}  // namespace torch_ort::aten_ops
