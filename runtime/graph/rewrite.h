#pragma once

#include <functional>
#include <optional>
#include <span>

#include "runtime/graph/builder.h"

namespace torch_ort::graph {

// Builds the replacement for a node from its rewritten inputs, or returns nothing to keep it.
using Rewriter = std::function<std::optional<Value>(Builder&, const Node&, const Values& inputs)>;

// Copies the nodes of `graph` into `g`, on the given inputs, and returns the outputs.
Values splice(Builder& g, const Graph& graph, const Values& inputs, const Rewriter& rewriter);

// A graph with the same inputs, scalars, outputs and checks.
Graph rewrite(const Graph& graph, const Rewriter& rewriter);

// A rewriter that gives each symbol its value.
Rewriter bind_symbols(Shape symbols);

// For each node, the latest one before it that computes the same, or else the node itself.
std::vector<ValueId> find_twins(const Graph& graph);

// Computes each repeated expression once.
Graph merge_duplicates(const Graph& graph);

// The id of a node that `rewrite` hands to its rewriter.
inline ValueId id_of(const Node& node, const Graph& graph) {
  return static_cast<ValueId>(&node - graph.nodes.data());
}

}  // namespace torch_ort::graph
