#include "backend/engine/executable.h"

#include <ATen/Context.h>
#include <ATen/record_function.h>

#include <algorithm>

#include "backend/engine/difference.h"
#include "backend/engine/run_profiler.h"
#include "runtime/aten/math_settings.h"
#include "runtime/aten/memory.h"
#include "runtime/aten/types.h"
#include "runtime/counters.h"

namespace torch_ort::backend {

Source::Source(Lowered lowered, std::unique_ptr<graph::SizeTable> sizes)
    : Lowered(std::move(lowered)),
      sizes(std::move(sizes)),
      is_deterministic(
          std::ranges::any_of(graph.nodes, runtime::is_deterministic, &graph::Node::settings)) {}

Executable::Executable(Engine& engine, std::shared_ptr<const Source> source,
                       std::unique_ptr<runtime::Program> program, graph::Ints sizes)
    : engine_(engine),
      source_(std::move(source)),
      program_(std::move(program)),
      sizes_(std::move(sizes)) {
  for (const graph::ValueId id : source_->graph.outputs) {
    const auto& [dtype, shape] = source_->graph[id].type;
    int64_t& bytes = output_bytes_.emplace_back(graph::info(dtype).bytes);
    for (const graph::Dim& size : shape) bytes *= size.evaluate(sizes_);
  }
}

size_t Executable::bytes_held() const {
  return sizeof(*this) + program_->bytes_held() +
         (sizes_.size() + output_bytes_.size()) * sizeof(int64_t) +
         (fresh_ ? graph::bytes_held(fresh_->source().graph) : 0);
}

Executable::Results Executable::run(std::span<void* const> inputs, std::span<const int64_t> scalars,
                                    std::span<const uint64_t> stamps, const SpentInputs& spent,
                                    Remains* remains, const RunSites& sites) const {
  RECORD_FUNCTION("torch_ort::run", c10::ArrayRef<const c10::IValue>());
  // Frozen weights change the rounding.
  if (source_->is_deterministic || at::globalContext().deterministicAlgorithms()) stamps = {};
  runtime::Bindings bindings{.inputs = inputs, .scalars = scalars, .stamps = stamps};
  std::unique_ptr<RunProfiler> profiler;
  if (profile::is_on() || (guard.isActive() && profile::is_torch_profiler_on())) {
    profiler = std::make_unique<RunProfiler>(engine_, source_->graph, source_->ops, sites);
    bindings.observer = profiler.get();
  }
  Results results =
      fresh_ ? run_and_compare(*fresh_, bindings) : run_program(bindings, spent, remains);
  if (profiler) profiler->finish();
  ++runtime::counters().graphs_run;
  return results;
}

Executable::Results Executable::run_program(runtime::Bindings bindings, const SpentInputs& spent,
                                            Remains* remains) const {
  Results results{std::vector<c10::Storage>(output_bytes_.size())};
  const auto allocate = [&](size_t output) {
    return (results.outputs[output] = engine_.allocate(output_bytes_[output])).mutable_data();
  };
  const runtime::Turnover turnover{allocate, [&](size_t input) {
                                     if (input < spent.is_spent.size() && spent.is_spent[input])
                                       spent.free(input);
                                   }};
  if (!spent.is_spent.empty() && program_->gains_from_freeing(spent.is_spent)) {
    bindings.turnover = &turnover;
  }
  std::vector<void*> outputs(output_bytes_.size());
  for (const auto& [input, output] : program_->donations())
    outputs[output] = bindings.inputs[input];
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool can_wait = bindings.turnover != nullptr && output_bytes_[i] != 0;
    if (outputs[i] == nullptr && !can_wait) outputs[i] = allocate(i);
  }
  bindings.outputs = outputs;
  if (const size_t checks = source_->graph.checks.size(); checks != 0) {
    results.status = engine_.allocate(checks * sizeof(int32_t));
    bindings.status = results.status.mutable_data();
  }
  std::vector<runtime::Progress> progress(remains != nullptr ? outputs.size() : 0);
  bindings.progress = progress;
  try {
    program_->run(bindings);
  } catch (const std::exception& error) {
    if (remains != nullptr) *remains = {std::move(results), std::move(progress)};
    raise_if_out_of_memory(error);
    throw;
  }
  return results;
}

// The fresh plan runs first, and overwrites nothing. It may do without some of the inputs.
Executable::Results Executable::run_and_compare(const Executable& fresh,
                                                const runtime::Bindings& bindings) const {
  const std::vector<size_t>& slots = source_->input_slots;
  std::vector<void*> inputs;
  for (const size_t slot : fresh.source().input_slots) {
    const auto own = std::ranges::find(slots, slot);
    ensure(own != slots.end(), "a plan that was bound to new sizes lacks an input");
    inputs.push_back(bindings.inputs[own - slots.begin()]);
  }
  const Results expected = fresh.run_program({.inputs = inputs, .scalars = bindings.scalars}, {});
  ensure(output_bytes_ == fresh.output_bytes_,
         "a plan that was bound to new sizes has wrong sizes");
  Results results = run_program(bindings, {});

  std::vector<c10::Storage> outputs = results.outputs;
  for (const auto& [input, output] : program_->donations()) {
    outputs[output] =
        runtime::borrow(bindings.inputs[input], output_bytes_[output], engine_.memory);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const graph::DType dtype = source_->graph[source_->graph.outputs[i]].type.dtype;
    const auto tensor = [&](const c10::Storage& memory) {
      return runtime::tensor_on(memory, c10::scalarTypeToTypeMeta(runtime::scalar_type(dtype)),
                                output_bytes_[i] / graph::info(dtype).bytes, 1);
    };
    if (const auto difference =
            describe_difference(tensor(outputs[i]), tensor(expected.outputs[i]), "the fresh one")) {
      internal_error("a plan that was bound to new sizes differs from a fresh one in " +
                     *difference);
    }
  }
  return results;
}

}  // namespace torch_ort::backend
