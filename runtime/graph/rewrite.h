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

// Whether the first value is to stand in for the second, a later one that computes the same.
using MergePolicy = std::function<bool(ValueId, ValueId)>;

// Computes each repeated expression once, unless the policy says otherwise.
Graph merge_duplicates(const Graph& graph, const MergePolicy& accepts = {});

}  // namespace torch_ort::graph
