#pragma once

// Questions about sizes for which one of the answers is always safe to act on.
//
// `a == b` guards whichever answer it gives, so a length that comes to equal 64 by chance would
// need another plan. These guard only the answer that the plan relies on. For numbers they are
// exact.

#include <optional>

#include "runtime/graph/dim.h"

namespace torch_ort::graph {

// The sizes of an FX graph have none, and only always_equal() takes those.
inline bool has_value(const Dim& dim) { return dim.is_number() || dim.table() != nullptr; }

// True means that it holds wherever the plan is used. False means nothing.
bool always_equal(const Dim& a, const Dim& b);
bool always_equal(const Shape& a, const Shape& b);
bool always_at_most(const Dim& a, const Dim& b);
bool always_divides(const Dim& divisor, const Dim& number);

// Its value, if that has never moved.
std::optional<int64_t> steady(const Dim& dim);
// A number that it never exceeds. One that moves is given room to grow.
int64_t upper_bound(const Dim& dim);

// For choices that are right either way, and only differ in speed or memory. If a size that has
// stayed under the threshold comes to exceed it by far, the choice is made again.
bool reaches(const Dim& dim, int64_t threshold);
// For the same kind of choice: the greatest value that it has had. This leaves no guard.
int64_t guess(const Dim& dim);

}  // namespace torch_ort::graph
