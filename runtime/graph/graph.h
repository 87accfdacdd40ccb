#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "runtime/graph/dim.h"
#include "runtime/graph/dtype.h"
#include "runtime/graph/ensure.h"
#include "runtime/graph/op.h"

namespace torch_ort::graph {

// A node has one result, so its position in the graph also names that value.
using ValueId = int32_t;

struct TensorType {
  DType dtype = DType::Float32;
  Shape shape;

  bool operator==(const TensorType&) const = default;
};

using Attribute = std::variant<int64_t, double, std::string, Ints>;
using Attributes = std::vector<std::pair<std::string_view, Attribute>>;  // the names are literals

// The settings, such as TF32, under which a node's op was called. A graph only passes them on to
// its library calls; runtime/aten/math_settings.h gives them their meaning.
enum class MathSettings : uint32_t {};
inline constexpr MathSettings kSettingsAtRun{};

// The position, among the ops that a front end lowered, of the one that a node comes from.
using OpIndex = int32_t;
inline constexpr OpIndex kNoOp = -1;

struct AtenCall;
// Where one of PyTorch's kernels leaves the exception that it raised inside a plan.
struct KernelError;

struct Node {
  Op op = Op::Identity;
  std::vector<ValueId> inputs;
  TensorType type;
  Attributes attributes;
  // Operands that come from sizes, such as the bounds of a slice. Unlike attributes, they can
  // change without a new session or kernel.
  std::vector<Shape> sizes;
  MathSettings settings = kSettingsAtRun;
  OpIndex origin = kNoOp;
  std::shared_ptr<const AtenCall> call;  // of an Aten node

  const Attribute* find(std::string_view name) const;

  template <class T>
  const T& attribute(std::string_view name) const {
    const Attribute* found = find(name);
    ensure(found != nullptr, "a node lacks an attribute");
    return std::get<T>(*found);
  }

  Number literal() const;  // of a Constant
};

// A condition on values that a Guard node tests while the graph runs.
struct Check {
  enum class Kind : uint8_t { Index, Runtime, Memory };  // the exception that PyTorch would raise

  Kind kind = Kind::Runtime;
  std::string message;
  std::shared_ptr<KernelError> error;  // if set, what to raise instead
};

// An ONNX graph in which every value has a known type and shape. Inputs and outputs are dense and
// row-major: other layouts appear as views next to them.
struct Graph {
  std::vector<Node> nodes;  // in topological order
  std::vector<ValueId> inputs;
  std::vector<ValueId> scalars;
  std::vector<ValueId> outputs;
  std::vector<Check> checks;  // a run reports one int32 for each, not zero if it failed

  const Node& operator[](ValueId id) const { return nodes[id]; }
  ValueId size() const { return static_cast<ValueId>(nodes.size()); }
};

inline Dim numel(const TensorType& type) { return product(type.shape); }
inline Dim nbytes(const TensorType& type) { return numel(type) * info(type.dtype).bytes; }
// The same, where sizes are numbers.
int64_t element_count(const TensorType& type);
int64_t byte_count(const TensorType& type);

// The same nodes, with each size at its value.
Graph evaluate(Graph graph, std::span<const int64_t> values);

// About how much memory it takes.
size_t bytes_held(const Node& node);
size_t bytes_held(const Graph& graph);

// Of its ops, their types and ranks, and how they are connected.
size_t hash_without_sizes(const Graph& graph);

// Drops the nodes that no output needs. Inputs and scalars stay.
void prune(Graph& graph);

}  // namespace torch_ort::graph
