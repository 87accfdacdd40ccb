#include "runtime/plan/fusion.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "runtime/graph/size_queries.h"
#include "runtime/plan/timeline.h"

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
    return kind == Kind::Same || (kind == Kind::Broadcast && always_equal(broadcast, domain));
  }
};

struct Read {
  ValueId anchor;
  ReadPattern pattern;
};

class Fuser {
 public:
  Fuser(const Graph& graph, Anchors anchors, const Overwrites& overwrites)
      : graph_(graph), anchors_(std::move(anchors)), overwrites_(overwrites), timeline_(graph) {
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
    int calls_before;
    bool has_readers = false;   // in other groups, so it cannot be put off any longer
    std::set<ValueId> sources;  // the inputs and anchors that it reads
  };

  ReadPattern through(const Node& node, ValueId input, const ReadPattern& pattern) const {
    const OpKind kind = kind_of(node.op);
    if (node.op == Op::Reshape || kind == OpKind::Reduction) return pattern;
    if (kind != OpKind::Elementwise && node.op != Op::Expand) return {ReadPattern::Kind::Other};
    if (numel(graph_[input].type) == numel(node.type)) return pattern;
    if (pattern.kind != ReadPattern::Kind::Same) return {ReadPattern::Kind::Other};
    return {ReadPattern::Kind::Broadcast,
            Domain::between(node.type.shape, graph_[input].type.shape)};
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
    return Domain::between((reduces ? graph_[node.inputs[0]] : node).type.shape, node.type.shape);
  }

  bool try_absorb(Group& group, State& state, int producer, const std::vector<Read>& reads) {
    Group& other = fusion_.groups[producer];
    const State& other_state = states_[producer];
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
        const Dim count = numel(graph_[source].type);  // to which a split may have added a little
        return states_[other].sources.contains(source) &&
               always_at_most(group.domain.total(), count + count / 8);
      };
      const Group& candidate = fusion_.groups[other];
      if (!candidate.members.empty() && states_[other].is_kernel &&
          always_equal(candidate.domain, group.domain) &&
          std::ranges::any_of(state.sources, is_shared)) {
        return other;
      }
    }
    return std::nullopt;
  }

  // A large result is not computed ahead of a call that it was recorded after.
  bool can_advance(const Node& node, const State& state, int place) const {
    return states_[place].calls_before == state.calls_before || !is_large(nbytes(node.type));
  }

  // Nor is the reading of large operands put off until after one, or past a write in place.
  bool can_postpone(int group, int calls_before) const {
    const State& state = states_[group];
    if (state.has_readers || group < groups_before_overwrite_) return false;
    const auto frees_memory = [&](ValueId member) { return anchors_.frees_memory[member]; };
    return state.calls_before == calls_before ||
           (!is_large(fusion_.groups[group].domain.total() * int64_t{sizeof(float)}) &&
            std::ranges::none_of(fusion_.groups[group].members, frees_memory));
  }

  // An anchor takes in the groups that it reads. It can join the latest of them where that one
  // stands, and the earlier ones have to move.
  void add(ValueId id) {
    const Node& node = graph_[id];
    Group group{{id}, own_domain(node)};
    State state{!is_library_call(node.op) && !is_assembly(node.op), anchors_.cost[id] + 1,
                timeline_.calls_before[id]};
    if (!state.is_kernel) fusion_.stored[id] = true;
    if (overwrites_.writes.contains(id)) groups_before_overwrite_ = std::ssize(fusion_.groups);

    ReadsByGroup reads;
    collect_reads(id, {}, reads, state.sources);
    int place = static_cast<int>(fusion_.groups.size());
    for (const auto& [producer, its_reads] : reads) {
      const bool is_latest = producer == reads.begin()->first;
      const bool can_meet = state.is_kernel && states_[producer].is_kernel &&
                            (is_latest ? can_advance(node, state, producer)
                                       : can_postpone(producer, state.calls_before));
      if (can_meet && try_absorb(group, state, producer, its_reads)) {
        if (is_latest) {
          place = producer;
          state.calls_before = states_[producer].calls_before;
        }
        continue;
      }
      states_[producer].has_readers = true;
      for (const Read& read : its_reads) fusion_.stored[read.anchor] = true;
    }
    if (group.domain.reduces() && place == std::ssize(fusion_.groups)) {
      const auto sibling = find_sibling(group, state, reads.empty() ? 0 : reads.begin()->first + 1);
      if (sibling && try_absorb(group, state, *sibling, {})) {
        place = *sibling;
        state.calls_before = states_[place].calls_before;
      }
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
  const Overwrites& overwrites_;
  Timeline timeline_;
  int64_t groups_before_overwrite_ = 0;
  Fusion fusion_;
  std::vector<State> states_;
};

}  // namespace

Fusion fuse(const Graph& graph, Anchors anchors, const Overwrites& overwrites) {
  return Fuser(graph, std::move(anchors), overwrites).fuse();
}

}  // namespace torch_ort::runtime::plan
