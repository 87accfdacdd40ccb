// Ops whose results have sizes that depend on values. Each reads one number from a graph, and
// computes the rest in ops that have rules.

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorOperators.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bincount_ops.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/equal_ops.h>
#include <ATen/ops/masked_select_ops.h>
#include <ATen/ops/nonzero_ops.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/repeat_interleave_ops.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/unique_consecutive_ops.h>
#include <ATen/ops/unique_dim_ops.h>
#include <torch/library.h>

#include "aten_ops/shapes.h"
#include "backend/on_claim.h"
#include "backend/ops/dispatch.h"

namespace torch_ort::backend {
namespace {

using at::Tensor;

// For a call that is not covered, or that PyTorch should refuse in its own words.
template <class Op>
using InPyTorch = at::native::call_fallback_fn_symint<&fall_back, Op>;

Tensor& write_out(Tensor& out, const Tensor& result) {
  if (at::native::resize_output(out, result.sizes()))
    out.as_strided_(result.sizes(), result.strides());
  return out.copy_(result);
}

// As in PyTorch, each column is contiguous.
Tensor nonzero(const Tensor& x) {
  const Tensor found = x.ne(0);
  return found.nonzero_static(found.sum().item<int64_t>()).t().contiguous().t();
}

Tensor& nonzero_out(const Tensor& x, Tensor& out) {
  if (out.scalar_type() != at::kLong || out.device() != x.device())
    return InPyTorch<at::_ops::nonzero_out>::call(x, out);
  return write_out(out, nonzero(x));
}

Tensor positions_of(const Tensor& mask) { return nonzero(mask.flatten()).flatten(); }

Tensor masked_select(const Tensor& x, const Tensor& mask) {
  if (aten_ops::not_bool(mask)) return InPyTorch<at::_ops::masked_select>::call(x, mask);
  const auto [wide_mask, wide] = at::expand_outplace(mask, x);
  return wide->take(positions_of(*wide_mask));
}

Tensor& masked_select_out(const Tensor& x, const Tensor& mask, Tensor& out) {
  if (!aten_ops::same_dtype(x, out) || out.device() != x.device())
    return InPyTorch<at::_ops::masked_select_out>::call(x, mask, out);
  at::assert_no_internal_overlap(out);
  at::assert_no_overlap(out, x);
  at::assert_no_overlap(out, mask);
  return write_out(out, masked_select(x, mask));
}

bool equal(const Tensor& a, const Tensor& b) {
  if (a.device() != b.device()) return InPyTorch<at::_ops::equal>::call(a, b);
  return a.sizes() == b.sizes() && a.eq(b).all().item<bool>();
}

using Groups = std::tuple<Tensor, Tensor, Tensor>;  // values, the group of each input, counts

// Groups the slices along `dim` that are equal and are neighbours, after sorting them if asked.
Groups group_slices(const Tensor& x, int64_t dim, bool sort) {
  const int64_t count = x.size(dim);
  Tensor order = at::arange(count, x.options().dtype(at::kLong));
  if (count == 0) return {x.clone(), order, order.clone()};
  Tensor rows = x.movedim(dim, 0).reshape({count, -1});
  for (int64_t column = rows.size(1) - 1; sort && column >= 0; --column) {
    order = order.take(rows.select(1, column).take(order).argsort(/*stable=*/true, 0, false));
  }
  if (sort) rows = rows.index_select(0, order);
  const Tensor differs = rows.slice(0, 1).ne(rows.slice(0, 0, -1)).any(1);
  const Tensor opens = at::cat({differs.new_ones(1), differs});
  const Tensor starts = positions_of(opens);
  return {x.movedim(dim, 0).index_select(0, order.take(starts)).movedim(0, dim),
          order.scatter(0, order, opens.cumsum(0) - 1),
          at::cat({starts.slice(0, 1), starts.new_full(1, count)}) - starts};
}

Groups group_elements(const Tensor& x, bool sort, bool want_inverse, bool want_counts) {
  const auto [values, inverse, counts] = group_slices(x.flatten(), 0, sort);
  return {values, want_inverse || want_counts ? inverse.view(x.sizes()) : inverse.new_empty(0),
          want_counts ? counts : counts.new_empty(0)};
}

Groups unique(const Tensor& x, bool /*sorted*/, bool want_inverse, bool want_counts) {
  return group_elements(x, /*sort=*/true, want_inverse, want_counts);
}

// Slices are sorted once for each of their elements, so long ones are left to PyTorch.
bool has_short_slices(const Tensor& x, int64_t dim) {
  constexpr int64_t kLongestSlice = 64;
  if (x.numel() > 0) return x.numel() / x.size(dim) <= kLongestSlice;
  return x.size(dim) == 0 && std::count(x.sizes().begin(), x.sizes().end(), 0) == 1;
}

// Where a NaN goes is up to PyTorch's own sort.
Groups unique_dim(const Tensor& x, int64_t dim, bool sorted, bool want_inverse, bool want_counts) {
  if (has_short_slices(x, dim) && !(x.is_floating_point() && x.isnan().any().item<bool>()))
    return group_slices(x, dim, /*sort=*/true);
  return InPyTorch<at::_ops::unique_dim>::call(x, dim, sorted, want_inverse, want_counts);
}

Groups unique_consecutive(const Tensor& x, bool want_inverse, bool want_counts,
                          std::optional<int64_t> dim) {
  if (!dim || (*dim == 0 && x.dim() == 1))
    return group_elements(x, /*sort=*/false, want_inverse, want_counts);
  if (x.numel() > 0 || has_short_slices(x, *dim)) return group_slices(x, *dim, /*sort=*/false);
  return InPyTorch<at::_ops::unique_consecutive>::call(x, want_inverse, want_counts, dim);
}

// Both numbers come from one graph.
std::pair<int64_t, int64_t> read_both(const Tensor& a, const Tensor& b) {
  const Tensor both = at::stack({a, b}).cpu();
  return {both[0].item<int64_t>(), both[1].item<int64_t>()};
}

Tensor repeat_interleave(const Tensor& repeats, std::optional<c10::SymInt> expected) {
  if (repeats.dim() == 1 && aten_ops::is_index(repeats)) {
    if (repeats.numel() == 0) return repeats.clone();
    const Tensor ends = repeats.cumsum(0);
    const auto [least, total] = read_both(repeats.min(), ends[-1]);
    if (least >= 0 && expected.value_or(total) == total) {
      return at::searchsorted(ends, at::arange(total, ends.options()),
                              repeats.scalar_type() == at::kInt, /*right=*/true);
    }
  }
  return InPyTorch<at::_ops::repeat_interleave_Tensor>::call(repeats, std::move(expected));
}

Tensor bincount(const Tensor& x, const std::optional<Tensor>& weights, c10::SymInt least_size) {
  const bool weighted = aten_ops::is_given(weights);
  if (x.dim() == 1 && x.numel() > 0 && aten_ops::is_index(x) && least_size >= 0 &&
      (!weighted || weights->sizes() == x.sizes())) {
    if (const auto [least, greatest] = read_both(x.min(), x.max()); least >= 0) {
      const Tensor terms =
          weighted ? weights->to(weights->scalar_type() == at::kFloat ? at::kFloat : at::kDouble)
                   : at::ones_like(x, at::kLong);
      return terms.new_zeros(std::max(greatest + 1, least_size.expect_int()))
          .index_add_(0, x, terms);
    }
  }
  return InPyTorch<at::_ops::bincount>::call(x, weights, std::move(least_size));
}

IMPL_ON_CLAIM(aten, PrivateUse1, m) {
  m.impl("nonzero", nonzero);
  m.impl("nonzero.out", nonzero_out);
  m.impl("masked_select", masked_select);
  m.impl("masked_select.out", masked_select_out);
  m.impl("equal", equal);
  m.impl("_unique2", unique);
  m.impl("unique_dim", unique_dim);
  m.impl("unique_consecutive", unique_consecutive);
  m.impl("repeat_interleave.Tensor", repeat_interleave);
  m.impl("bincount", bincount);
}

}  // namespace
}  // namespace torch_ort::backend
