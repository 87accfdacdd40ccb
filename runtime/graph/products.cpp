#include "runtime/graph/products.h"

#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::graph {
namespace {

// The value of a 1 in each nibble of a word, in the shape (i, t, e).
Value nibble_units(Builder& g) {
  const Value nibble = reshape(iota(g, 4), {4, 1, 1}) + iota(g, 2) * 4;
  return cast(round(pow(16.0, cast(nibble, DType::Float64))), DType::Int64);
}

Value int4_body(Value x, Value packed, Value scales) {
  const Shape& tiles = packed.shape();
  const Dim rows = tiles[0] * 8;
  const Value words =
      reshape(transpose(reshape(packed, {tiles[0], tiles[1], 8, 4, tiles[3]}), {0, 2, 1, 4, 3}),
              {rows, tiles[1] * tiles[3], 1, 4, 1});
  const Value units = nibble_units(x.builder());
  const Value nibbles = (words & cast(units * 15, DType::Int32)) / cast(units, DType::Int32) & 15;
  const Value groups = reshape(cast(nibbles - 8, DType::Float32),
                               {rows, scales.size(0), x.size(1) / scales.size(0)});
  const Value factors = swap_axes(widen(scales), 0, 1);
  const Value weight = groups * narrow(factors, 2, 0, 1) + narrow(factors, 2, 1, 1);
  return matmul(x, swap_axes(reshape(cast(weight, x.dtype()), {rows, x.size(1)}), 0, 1));
}

// The axes of the weight are (blocks, groups, columns of a group, halves, rows of a half).
Value blocked_int4_body(Value x, Value packed, Value scales, int64_t block) {
  const Dim groups = scales.size(0);
  const Dim blocks = scales.size(1) / block;
  const Value both =
      cast(reshape(packed, {blocks, groups, x.size(1) / groups, 1, block / 2}), DType::Float32);
  const Value high = floor(both * (1.0 / 16));
  const Value nibbles = where(unsqueeze(iota(x.builder(), 2), 1) == 0, both - high * 16, high);
  const auto factor = [&](int64_t index) {
    return swap_axes(reshape(narrow(widen(scales), 2, index, 1), {groups, blocks, 1, 2, block / 2}),
                     0, 1);
  };
  const Value weight = reshape((nibbles - 8) * factor(0) + factor(1), {blocks, x.size(1), block});
  const Value products = matmul(unsqueeze(widen(x), 0), weight);
  return cast(reshape(swap_axes(products, 0, 1), {x.size(0), scales.size(1)}), x.dtype());
}

Value clamped(Value positions, const Dim& size) {
  return minimum(maximum(positions, 0), positions.builder().size(size - 1));
}

// The group of each position. Those past the end get the last one.
Value group_of(Value positions, Value ends) {
  const Value passed = sum(cast(ends <= unsqueeze(positions, 1), DType::Int64), {1});
  return clamped(flatten(passed), ends.size(0));
}

// Cuts each group into tiles of one length, so that all are multiplied as a batch. That takes at
// most twice as many tiles as there are groups.
struct Tiles {
  Tiles(Value given_ends, const Dim& count)
      : g(given_ends.builder()),
        length(divide_up(count, given_ends.size(0))),
        ends(cast(given_ends, DType::Int64)),
        starts(narrow(concat({full(g, {DType::Int64, {1}}, 0), ends}, 0), 0, 0, ends.size(0))),
        counts((ends - starts + g.size(length - 1)) / g.size(length)),
        firsts(cumsum(counts, 0) - counts),
        groups(group_of(iota(g, min(count, count / length + ends.size(0))), firsts + counts)) {}

  // What each place of each tile holds. Some are past the end of their group.
  Value members() const {
    const Value first = gather(starts - firsts * g.size(length), groups, 0);
    return unsqueeze(first, 1) +
           reshape(iota(g, groups.size(0) * length), {groups.size(0), length});
  }

  // The inverse of that.
  Value places(Value members) const {
    const Value shift = gather(firsts * g.size(length) - starts, group_of(members, ends), 0);
    return clamped(members + shift, groups.size(0) * length);
  }

  Builder& g;
  Dim length;
  Value ends;
  Value starts;
  Value counts;  // of each group's tiles
  Value firsts;  // and the first of them
  Value groups;  // of each tile
};

Value grouped_rows_body(Value a, Value b, Value ends) {
  const Value rows = iota(a.builder(), a.size(0));
  if (has_few_rows_per_group(a.shape(), b.shape())) {
    const Value chosen = gather(b, group_of(rows, cast(ends, DType::Int64)), 0);
    return reshape(matmul(unsqueeze(a, 1), chosen), {a.size(0), b.size(2)});
  }
  const Tiles tiles(ends, a.size(0));
  const Value products =
      matmul(gather(a, clamped(tiles.members(), a.size(0)), 0), gather(b, tiles.groups, 0));
  return gather(reshape(products, {products.size(0) * tiles.length, b.size(2)}), tiles.places(rows),
                0);
}

Value grouped_sums_body(const Node& node, Value a, Value b, Value ends) {
  const Tiles tiles(ends, b.size(0));
  const Value members = tiles.members();
  const Value is_member = unsqueeze(members < unsqueeze(gather(tiles.ends, tiles.groups, 0), 1), 2);
  const auto tiled = [&](Value x) {
    return where(is_member, gather(widen(x), clamped(members, x.size(0)), 0), 0);
  };
  const Value products = matmul(swap_axes(tiled(swap_axes(a, 0, 1)), 1, 2), tiled(b));
  const Value zeros = full(a.builder(), {products.dtype(), node.type.shape}, 0);
  return cast(scatter_add(zeros, along_axis(tiles.groups, 0, 3), products, 0), node.type.dtype);
}

}  // namespace

Value int_matmul(Value a, Value b) {
  return a.builder().add(Op::IntMatMul, {a, b}, {DType::Int32, {a.size(0), b.size(1)}});
}

Value pack_int4(Value pairs, const Shape& packed) {
  const Value bytes =
      reshape(cast(pairs, DType::Int64), {packed[0], 8, packed[1], packed[3], 4, 4, 1});
  const Value nibbles = where(iota(pairs.builder(), 2) == 0, bytes / 16, bytes & 15);
  const Value words = sum(nibbles * nibble_units(pairs.builder()), {4, 6});
  return reshape(transpose(cast(words, DType::Int32), {0, 2, 1, 5, 3, 4, 6}), packed);
}

Value int4_matmul(Value x, Value packed, Value scales, int64_t group, int64_t block) {
  return x.builder().add(Op::Int4MatMul, {x, packed, scales},
                         {x.dtype(), {x.size(0), scales.size(1)}},
                         {{"group", group}, {"block", block}});
}

Value scaled_matmul(const ScaledOperands& operands, DType dtype, bool sums_roughly) {
  const auto as_matrix = [](Value x) { return x.rank() == 2 ? x : reshape(x, {1, 1}); };
  Values inputs{operands.a, operands.b, as_matrix(operands.a_scale), as_matrix(operands.b_scale)};
  if (operands.bias) inputs.push_back(*operands.bias);
  return operands.a.builder().add(Op::ScaledMatMul, inputs,
                                  {dtype, {operands.a.size(0), operands.b.size(1)}},
                                  {{"sums_roughly", int64_t{sums_roughly}}});
}

Value grouped_matmul(Value a, Value b, Value ends) {
  Shape shape{a.size(0), b.size(-1)};
  if (b.rank() == 2) shape.insert(shape.begin(), ends.size(0));
  return a.builder().add(Op::GroupedMatMul, {a, b, ends}, {a.dtype(), std::move(shape)});
}

bool has_few_rows_per_group(const Shape& a, const Shape& b) {
  return b.size() == 3 && has_value(a[0]) && has_value(b[0]) && always_at_most(a[0], b[0]);
}

Value product_body(const Node& node, const Values& inputs) {
  const Value a = inputs[0];
  const Value b = inputs[1];
  if (node.op == Op::IntMatMul) return matmul(cast(a, DType::Int32), cast(b, DType::Int32));
  if (node.op == Op::Int4MatMul) {
    const int64_t block = node.attribute<int64_t>("block");
    return block == 0 ? int4_body(a, b, inputs[2]) : blocked_int4_body(a, b, inputs[2], block);
  }
  if (node.op == Op::ScaledMatMul) {
    const Value scaled = matmul(widen(a), widen(b)) * inputs[2] * inputs[3];
    return cast(inputs.size() > 4 ? scaled + cast(inputs[4], scaled.dtype()) : scaled,
                node.type.dtype);
  }
  return b.rank() == 3 ? grouped_rows_body(a, b, inputs[2])
                       : grouped_sums_body(node, a, b, inputs[2]);
}

}  // namespace torch_ort::graph
