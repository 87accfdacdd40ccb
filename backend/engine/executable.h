#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/engine/engine.h"
#include "backend/engine/op_sites.h"
#include "runtime/graph/size_table.h"

namespace torch_ort::aten_ops {
struct Operator;
}

namespace torch_ort::backend {

using Ops = std::vector<const aten_ops::Operator*>;

// What a front end makes of its ops.
struct Lowered {
  graph::Graph graph;
  runtime::Donations offered;
  Ops ops;
  // The front end's own numbers for the graph's inputs and outputs.
  std::vector<size_t> input_slots;
  std::vector<size_t> output_slots;  // further outputs only keep checks from being pruned
  std::vector<size_t> check_ops;     // for each check, the position of its op
};

// All that the executables of one plan share.
struct Source : Lowered {
  // `sizes` is the table that the graph's tracked sizes are in, if it has any.
  Source(Lowered lowered, std::unique_ptr<graph::SizeTable> sizes);

  std::unique_ptr<graph::SizeTable> sizes;
  bool is_deterministic;  // whether any of its ops was called under that setting
};

// The inputs whose memory the caller no longer needs after a run.
struct SpentInputs {
  std::vector<bool> is_spent;  // by input; may be empty
  std::function<void(size_t input)> free;
};

// A graph that an engine can run, at one set of sizes.
class Executable {
 public:
  struct Results {
    std::vector<c10::Storage> outputs;  // null for one that was written over its donated input
    c10::Storage status;                // null if the graph has no checks
  };

  // What is left of a run that raised.
  struct Remains : Results {
    std::vector<runtime::Progress> progress;  // by output; empty if it never began
  };

  // `sizes` are the values of the source's table.
  Executable(Engine& engine, std::shared_ptr<const Source> source,
             std::unique_ptr<runtime::Program> program, graph::Ints sizes = {});

  // Every run is to be compared with one of this executable, which has a plan of its own.
  void check_against(std::unique_ptr<const Executable> fresh) { fresh_ = std::move(fresh); }

  // Only a profile looks at `sites`.
  Results run(std::span<void* const> inputs, std::span<const int64_t> scalars,
              std::span<const uint64_t> stamps, const SpentInputs& spent = {},
              Remains* remains = nullptr, const RunSites& sites = {}) const;

  const Source& source() const { return *source_; }
  // Its sizes may be tracked ones, which must not be looked at.
  std::shared_ptr<const graph::Graph> graph() const { return {source_, &source_->graph}; }
  graph::Graph concrete_graph() const { return evaluate(source_->graph, sizes_); }
  const runtime::Program& program() const { return *program_; }
  size_t bytes_held() const;

 private:
  Results run_program(runtime::Bindings bindings, const SpentInputs& spent,
                      Remains* remains = nullptr) const;
  Results run_and_compare(const Executable& fresh, const runtime::Bindings& bindings) const;

  Engine& engine_;
  std::shared_ptr<const Source> source_;
  std::unique_ptr<runtime::Program> program_;
  graph::Ints sizes_;
  graph::Ints output_bytes_;
  std::unique_ptr<const Executable> fresh_;
};

}  // namespace torch_ort::backend
