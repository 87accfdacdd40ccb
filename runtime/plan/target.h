#pragma once

// What the planner knows of the machine that it plans for.

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::plan {

struct Body;
struct LibraryCall;

// A buffer is named by the value that it was made for.
using BufferId = graph::ValueId;

// An op that a target hands to a library.
struct LibraryOp {
  enum class Layout : uint8_t {
    RowMajor,
    ChannelsLastIfAnyOperandIs,
    ChannelsLastInOwnTypes,  // and otherwise as the last
    ChannelsLast,
    AsFirstOperand,
  };

  graph::Op op;
  Layout layout = Layout::RowMajor;  // of its result
  bool allocates_result = false;     // as opposed to writing where it is told to
  // Its multiplications and additions, if those are what it costs.
  graph::Dim (*flops)(const graph::Graph&, const graph::Node&) = nullptr;
  // For a function that the library covers in part: the attributes that say how it runs this node,
  // or nothing to have the node inlined.
  std::function<std::optional<graph::Attributes>(const graph::Graph&, const graph::Node&,
                                                 bool has_extras)>
      accept;
};

// The attribute by which `accept` says that a call looks at values on the host, and so cannot be
// replayed.
inline constexpr std::string_view kNeedsHost = "needs_host";

// What a target makes of a fused body, such as a kernel's source and parameters.
class Routine {
 public:
  virtual ~Routine() = default;
  // Whether one step can run this as well as `count` routines like `first`.
  virtual bool can_join(const Routine& /*first*/, size_t /*count*/) const { return false; }
  // Whether it can share a step with a few routines of other kinds, such as `first`.
  virtual bool can_mix(const Routine& /*first*/) const { return false; }
  // The same for routines that can join each other.
  virtual size_t hash() const { return 0; }
};

struct Target {
  std::vector<LibraryOp> library;
  bool pads_products = false;          // padding.h
  bool splits_reductions = false;      // splitting.h
  bool reduces_thin_products = false;  // thin_products.h and few_queries.h
  bool folds_norms = false;            // folded_norms.h
  bool fuses_epilogues = false;        // epilogues.h
  bool merges_products = false;        // freezing.h
  bool spares_memory = false;          // by packing only a graph's smaller weights; freezing.h
  // Those in which the target has products and convolutions of its own; own_products.h
  std::vector<graph::DType> own_types;
  // The elements from which a kernel takes longer than starting one more does.
  int64_t large_kernel = 1 << 20;
  int64_t panel_width = 0;  // of frozen weights, if they are packed; freezing.h
  // Set if its own products multiply bfloat16 as it is. It tells whether an op's settings let a
  // float32 product or convolution do that too.
  bool (*allows_bfloat16)(graph::MathSettings settings, bool is_convolution) = nullptr;
  // A failed check sets its int32 in the `status` buffer.
  std::unique_ptr<Routine> (*generate)(const Body& body, BufferId status) = nullptr;
  // A kernel for attention in one pass (few_queries.h). It is null if the target has none.
  std::unique_ptr<Routine> (*generate_attention)(const LibraryCall& call) = nullptr;
  // The target's own routine for a call, or null to leave it to ATen.
  std::unique_ptr<Routine> (*adopt)(const LibraryCall& call) = nullptr;

  bool owns(graph::DType dtype) const { return std::ranges::count(own_types, dtype) != 0; }

  // Null if the library lacks the op.
  const LibraryOp* find(graph::Op op) const {
    for (const LibraryOp& entry : library) {
      if (entry.op == op) return &entry;
    }
    return nullptr;
  }
};

// In a graph that has been prepared, all that is not computed by generated code.
constexpr bool is_library_call(graph::Op op) {
  using enum graph::OpKind;
  const bool is_generated = op == graph::Op::StridedWrite || op == graph::Op::Philox;
  return kind_of(op) == Library || (kind_of(op) == Function && !is_generated);
}

// Whether a value is written piece by piece, each piece by a pointwise kernel.
constexpr bool is_assembly(graph::Op op) {
  return kind_of(op) == graph::OpKind::Assembly || op == graph::Op::StridedWrite;
}

}  // namespace torch_ort::runtime::plan
