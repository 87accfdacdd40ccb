#include "runtime/ort/fusion.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>

#include "runtime/ort/fused_kernel.h"

namespace torch_ort::runtime::ort {
namespace {

using namespace graph;

// Each instruction has a tile of its own, and they must all fit in the cache.
constexpr int kLongestChain = 48;

int64_t bits_of(const Node& constant) {
  if (!is_floating(constant.type.dtype)) return std::get<int64_t>(constant.literal());
  const double number = std::get<double>(constant.literal());
  if (constant.type.dtype == DType::Float64) return std::bit_cast<int64_t>(number);
  return std::bit_cast<int32_t>(static_cast<float>(number));
}

// Nodes of one shape share a region if they are joined by an edge and are in the same stage. Every
// other edge leads to a later stage, so no path can leave a region and come back.
class Regions {
 public:
  explicit Regions(const Graph& graph)
      : graph_(graph),
        fusable_(graph.size()),
        uniform_(graph.size()),
        chain_(graph.size()),
        parent_(graph.size()) {
    std::vector<int> stages = earliest_stages();
    postpone(stages);
    std::iota(parent_.begin(), parent_.end(), 0);
    for (ValueId id = 0; id < graph.size(); ++id) {
      for (const ValueId input : graph[id].inputs) {
        if (joins(input, id) && stages[input] == stages[id])
          parent_[region_of(input)] = region_of(id);
      }
    }
  }

  bool is_fused(ValueId id) const { return fusable_[id]; }
  // Arithmetic on scalars is repeated in each region that needs it.
  bool is_uniform(ValueId id) const { return uniform_[id]; }

  ValueId region_of(ValueId id) {
    while (parent_[id] != id) id = parent_[id] = parent_[parent_[id]];
    return id;
  }

  const Shape& domain(ValueId id) const {
    return graph_[is_reduction(id) ? graph_[id].inputs[0] : id].type.shape;
  }

 private:
  bool is_reduction(ValueId id) const { return kind_of(graph_[id].op) == OpKind::Reduction; }

  bool joins(ValueId input, ValueId user) const {
    return fusable_[input] && fusable_[user] && !uniform_[input] && !is_reduction(input) &&
           chain_[input] != kLongestChain && domain(input) == domain(user);
  }

  std::vector<int> earliest_stages() {
    std::vector<int> stages(graph_.size());
    for (ValueId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      fusable_[id] = !node.inputs.empty() && is_fusable(node, graph_[node.inputs.back()].type);
      // An input is not, since a result may be written over it.
      uniform_[id] = kind_of(node.op) == OpKind::Leaf ? node.op != Op::Input
                                                      : fusable_[id] && node.op != Op::Philox;
      int chain = 0;
      for (const ValueId input : node.inputs) {
        uniform_[id] = uniform_[id] && uniform_[input];
        chain = std::max(chain, uniform_[input] || joins(input, id) ? chain_[input] : 0);
        if (!uniform_[input])
          stages[id] = std::max(stages[id], stages[input] + (joins(input, id) ? 0 : 1));
      }
      chain_[id] = chain % kLongestChain + 1;
    }
    return stages;
  }

  // What needs nothing, such as a dropout mask, is computed where it is first used.
  void postpone(std::vector<int>& stages) const {
    constexpr int kUnused = std::numeric_limits<int>::max();
    std::vector<int> latest(graph_.size(), kUnused);
    for (ValueId id = graph_.size() - 1; id >= 0; --id) {
      if (fusable_[id] && !uniform_[id] && latest[id] != kUnused) stages[id] = latest[id];
      for (const ValueId input : graph_[id].inputs) {
        latest[input] = std::min(latest[input], stages[id] - (joins(input, id) ? 0 : 1));
      }
    }
  }

  const Graph& graph_;
  std::vector<bool> fusable_;
  std::vector<bool> uniform_;
  std::vector<int> chain_;  // the length of the longest chain that ends in each node
  std::vector<ValueId> parent_;
};

class ProgramBuilder {
 public:
  ProgramBuilder(const Graph& graph, Regions& regions, ValueId member)
      : graph_(graph),
        regions_(regions),
        region_(regions.region_of(member)),
        node_{.op = "Fused", .sizes = regions.domain(member)} {}

  void add_output(ValueId id) {
    const int64_t instruction = emit(id);
    program_[instruction].output = std::ssize(node_.outputs);
    node_.outputs.push_back(id);
  }

  const std::vector<ValueId>& inputs() const { return node_.inputs; }

  CustomNode finish() && {
    Ints words(program_.size() * sizeof(Instruction) / sizeof(int64_t));
    std::memcpy(words.data(), program_.data(), words.size() * sizeof(int64_t));
    node_.attributes = {{"program", std::move(words)}};
    return std::move(node_);
  }

 private:
  int64_t emit(ValueId id) {
    const Node& node = graph_[id];
    if (node.op == Op::Expand) return emit(node.inputs[0]);  // every input broadcasts
    if (const auto found = known_.find(id); found != known_.end()) return found->second;
    Instruction instruction{
        static_cast<int64_t>(node.op),
        static_cast<int64_t>(node.type.dtype),
        {},
        int64_t{node.type.shape.empty() && kind_of(node.op) != OpKind::Reduction},
        -1};
    if (node.op == Op::Constant) {
      instruction.operands[0] = bits_of(node);
    } else if (regions_.is_fused(id) &&
               (regions_.is_uniform(id) || regions_.region_of(id) == region_)) {
      for (size_t i = 0; i < node.inputs.size(); ++i)
        instruction.operands.at(i) = emit(node.inputs[i]);
      if (node.find("axes") != nullptr)
        instruction.operands[1] = std::ssize(node.attribute<Ints>("axes"));
    } else {
      instruction.op = static_cast<int64_t>(Op::Input);
      instruction.operands[0] = std::ssize(node_.inputs);
      node_.inputs.push_back(id);
    }
    program_.push_back(instruction);
    return known_[id] = std::ssize(program_) - 1;
  }

  const Graph& graph_;
  Regions& regions_;
  ValueId region_;
  CustomNode node_;
  std::vector<Instruction> program_;
  std::map<ValueId, int64_t> known_;
};

}  // namespace

std::vector<CustomNode> fuse(const Graph& graph) {
  Regions regions(graph);
  std::map<ValueId, ProgramBuilder> builders;
  std::vector<bool> needed(graph.size());
  for (const ValueId output : graph.outputs) needed[output] = true;
  for (ValueId id = graph.size() - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    const std::vector<ValueId>* inputs = &graph[id].inputs;
    if (regions.is_fused(id)) {
      ProgramBuilder& builder =
          builders.try_emplace(regions.region_of(id), graph, regions, id).first->second;
      builder.add_output(id);
      inputs = &builder.inputs();
    }
    for (const ValueId input : *inputs) needed[input] = true;
  }
  std::vector<CustomNode> nodes;
  nodes.reserve(builders.size());
  for (auto& [region, builder] : builders) nodes.push_back(std::move(builder).finish());
  return nodes;
}

}  // namespace torch_ort::runtime::ort
