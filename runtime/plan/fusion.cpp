#include "runtime/plan/fusion.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// Keeps a kernel's registers, parameters and compile time in bounds.
constexpr int kMaxKernelCost = 160;
// How many groups back a reduction looks for another one of the same data.
constexpr int kSiblingReach = 8;

// Which element of a value is read for each element that is computed.
struct ReadPattern {
  enum class Kind : uint8_t { Same, Broadcast, Other };

  Kind kind = Kind::Same;
  Domain broadcast;

  // Whether, in a kernel with this domain, the reader has that element at hand.
  bool stays_within(const Domain& domain) const {
    return kind == Kind::Same || (kind == Kind::Broadcast && broadcast == domain);
  }
};

struct Read {
  ValueId anchor;
  ReadPattern pattern;
};

class Fuser {
 public:
  Fuser(const Graph& graph, Anchors anchors) : graph_(graph), anchors_(std::move(anchors)) {
    fusion_.group_of.assign(graph.nodes.size(), Fusion::kNoGroup);
    fusion_.stored = anchors_.needs_memory;
  }

  Fusion fuse() && {
    for (ValueId id = 0; id < graph_.size(); ++id) {
      if (anchors_.is_anchor[id]) add(id);
    }
    return std::move(fusion_);
  }

 private:
  using ReadsByGroup = std::map<int, std::vector<Read>, std::greater<>>;  // the latest first

  struct State {
    bool is_kernel;
    int cost;
    bool has_readers = false;   // in other groups, so it cannot be put off any longer
    std::set<ValueId> sources;  // the inputs and anchors that it reads
  };

  ReadPattern through(const Node& node, ValueId input, const ReadPattern& pattern) const {
    const OpKind kind = kind_of(node.op);
    if (node.op == Op::Reshape || kind == OpKind::Reduction) return pattern;
    if (kind != OpKind::Elementwise && node.op != Op::Expand) return {ReadPattern::Kind::Other};
    if (element_count(graph_[input].type) == element_count(node.type)) return pattern;
    if (pattern.kind != ReadPattern::Kind::Same) return {ReadPattern::Kind::Other};
    return {ReadPattern::Kind::Broadcast, Domain::between(sizes_of(node), sizes_of(graph_[input]))};
  }

  void collect_reads(ValueId id, const ReadPattern& pattern, ReadsByGroup& reads,
                     std::set<ValueId>& sources) const {
    for (const ValueId input : graph_[id].inputs) {
      const ReadPattern next = through(graph_[id], input, pattern);
      if (anchors_.is_anchor[input] || graph_[input].op == Op::Input) {
        sources.insert(input);
      }
      if (anchors_.is_anchor[input]) {
        reads[fusion_.group_of[input]].push_back({input, next});
      } else {
        collect_reads(input, next, reads, sources);
      }
    }
  }

  Domain own_domain(const Node& node) const {
    const bool reduces = kind_of(node.op) == OpKind::Reduction;
    return Domain::between(sizes_of(reduces ? graph_[node.inputs[0]] : node), sizes_of(node));
  }

  bool try_absorb(Group& group, State& state, int producer, const std::vector<Read>& reads) {
    Group& other = fusion_.groups[producer];
    const State& other_state = states_[producer];
    if (!state.is_kernel || !other_state.is_kernel) return false;
    if (state.cost + other_state.cost > kMaxKernelCost) return false;
    const auto domain = join(group.domain, other.domain);
    if (!domain) return false;
    for (const Read& read : reads) {
      if (!read.pattern.stays_within(*domain)) return false;
    }
    group.domain = *domain;
    group.members.insert(group.members.end(), other.members.begin(), other.members.end());
    other.members.clear();
    state.cost += other_state.cost;
    state.sources.insert(other_state.sources.begin(), other_state.sources.end());
    state.has_readers = state.has_readers || other_state.has_readers;
    return true;
  }

  // A group from `earliest` on that reduces the same data in the same way.
  std::optional<int> find_sibling(const Group& group, const State& state, int earliest) const {
    const auto count = static_cast<int>(fusion_.groups.size());
    for (int other = count - 1; other >= std::max(earliest, count - kSiblingReach); --other) {
      const auto is_shared = [&](ValueId source) {
        return element_count(graph_[source].type) >= group.domain.total() &&
               states_[other].sources.contains(source);
      };
      const Group& candidate = fusion_.groups[other];
      if (!candidate.members.empty() && candidate.domain == group.domain &&
          std::ranges::any_of(state.sources, is_shared)) {
        return other;
      }
    }
    return std::nullopt;
  }

  // An anchor takes in the groups that it reads. It can join the latest of them where that one
  // stands; the earlier ones have to move, which only those without readers can.
  void add(ValueId id) {
    const Node& node = graph_[id];
    Group group{{id}, own_domain(node)};
    State state{!is_library_call(node.op) && !is_assembly(node.op), anchors_.cost[id] + 1};
    if (!state.is_kernel) fusion_.stored[id] = true;

    ReadsByGroup reads;
    collect_reads(id, {}, reads, state.sources);
    int place = static_cast<int>(fusion_.groups.size());
    for (const auto& [producer, its_reads] : reads) {
      const bool is_latest = producer == reads.begin()->first;
      if ((is_latest || !states_[producer].has_readers) &&
          try_absorb(group, state, producer, its_reads)) {
        if (is_latest) place = producer;
        continue;
      }
      states_[producer].has_readers = true;
      for (const Read& read : its_reads) fusion_.stored[read.anchor] = true;
    }
    if (group.domain.reduces() && place == std::ssize(fusion_.groups)) {
      const auto sibling = find_sibling(group, state, reads.empty() ? 0 : reads.begin()->first + 1);
      if (sibling && try_absorb(group, state, *sibling, {})) place = *sibling;
    }

    fusion_.groups.resize(std::max<size_t>(fusion_.groups.size(), place + 1));
    states_.resize(fusion_.groups.size());
    std::sort(group.members.begin(), group.members.end());
    for (const ValueId member : group.members) fusion_.group_of[member] = place;
    fusion_.groups[place] = std::move(group);
    states_[place] = std::move(state);
  }

  const Graph& graph_;
  Anchors anchors_;
  Fusion fusion_;
  std::vector<State> states_;
};

}  // namespace

Fusion fuse(const Graph& graph, Anchors anchors) { return Fuser(graph, std::move(anchors)).fuse(); }

}  // namespace torch_ort::runtime::plan
