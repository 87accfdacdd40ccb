#include "backend/compile/compiled_graph.h"

#include <ATen/ops/empty_strided.h>

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <tuple>

#include "backend/compile/engine_choice.h"
#include "backend/device/allocator.h"
#include "backend/device/device.h"
#include "backend/device/generator.h"
#include "backend/engine/early_checks.h"
#include "backend/engine/flags.h"
#include "backend/engine/profile.h"
#include "runtime/aten/complex.h"
#include "runtime/aten/memory.h"
#include "runtime/counters.h"
#include "runtime/graph/kernel_call.h"

namespace torch_ort::backend {

using graph::evaluate;

namespace {

// Null if the engine is synchronous, or unless all checks are of values that are quick to get.
std::unique_ptr<GraphPlans> plan_early_checks(Engine& engine, const graph::Graph& graph) {
  if (!engine.traits().is_asynchronous || graph.checks.empty() || !is_costly(graph)) return nullptr;
  if (has_kernel_checks(graph)) return nullptr;
  graph::Graph checks = any_failure(graph);
  if (is_costly(checks)) return nullptr;
  return std::make_unique<GraphPlans>(engine, std::move(checks), Ops());
}

graph::Ints strides_in_order(at::IntArrayRef sizes, const graph::Ints& order) {
  using graph::permuted;
  return permuted(graph::contiguous_strides(permuted(sizes.vec(), order)),
                  graph::inverse_permutation(order));
}

// FX works out a view's strides from those that it expects of the base.
at::Tensor with_strides(const at::Tensor& x, const graph::Ints& strides) {
  if (runtime::has_strides(x, strides)) return x;
  runtime::counters().copied_bytes += static_cast<int64_t>(x.nbytes());
  return at::empty_strided(x.sizes(), strides, x.options()).copy_(x);
}

// Which tensors have memory in common with another. Separate storages can, as from NumPy.
std::vector<bool> find_overlaps(const std::vector<at::Tensor>& tensors, const Engine& engine) {
  std::vector<std::tuple<int64_t, int64_t, size_t>> ranges;
  for (const at::Tensor& x : tensors) {
    const Window window(x, engine);
    const auto start = reinterpret_cast<int64_t>(window.start);
    ranges.emplace_back(start, start + window.count * x.element_size(), ranges.size());
  }
  std::ranges::sort(ranges);
  std::vector<bool> overlaps(tensors.size());
  int64_t furthest_end = 0;
  size_t furthest = 0;
  for (const auto& [start, end, index] : ranges) {
    if (start < furthest_end) overlaps[index] = overlaps[furthest] = true;
    if (end > furthest_end) std::tie(furthest_end, furthest) = std::pair(end, index);
  }
  return overlaps;
}

// Nothing tells us when a cpu or cuda tensor is read, so a failed check is raised at the call.
void raise_any_failure(const Executable& executable, const c10::Storage& status, size_t outputs) {
  Verdict verdict(executable.graph(), status, {}, outputs);
  for (size_t i = 0; i < outputs; ++i) {
    if (const Fault fault = verdict.fault(i)) raise(*fault);
  }
}

// What the executor keeps between runs may be in the way. A run that writes in place may have done
// so in part, and is not made again.
Executable::Results run_or_make_room(const Engine& engine, const Executable& executable,
                                     c10::function_ref<Executable::Results()> run) try {
  return run();
} catch (const c10::OutOfMemoryError&) {
  engine.executor->empty_cache();
  if (!executable.program().donations().empty()) throw;
  return run();
}

}  // namespace

CompiledGraph::CompiledGraph(const c10::intrusive_ptr<FxLowering>& lowering,
                             const c10::IValue& returns, c10::Device device,
                             const std::string& executor, bool freeze)
    : mutations_(lowering->mutations()),
      sites_(lowering->sites()),
      device_(device),
      engine_(choose_engine(device, executor)) {
  graph::Graph graph = lowering->finish();
  if (freeze) stamps_.resize(graph.inputs.size());
  early_checks_ = plan_early_checks(engine_, graph);
  runtime::Donations written;
  for (const Mutation& mutation : mutations_) written.push_back({mutation.input, mutation.output});
  auto held = early_checks_ && !written.empty() ? with_writes_held(graph, written) : std::nullopt;
  holds_writes_ = held.has_value();
  plans_ = std::make_unique<GraphPlans>(engine_, std::move(held ? *held : graph), lowering->ops());
  for (const c10::IValue& entry : returns.toTupleRef().elements()) {
    const auto& fields = entry.toTupleRef().elements();
    returns_.push_back({static_cast<size_t>(fields[0].toInt()), fields[1].toScalarType(),
                        parse_shape(fields[2]), parse_shape(fields[3]), parse_dim(fields[4]),
                        parse_shape(fields[5]), fields[6].toBool()});
  }
}

at::Tensor CompiledGraph::in_engine_memory(const at::Tensor& input) const {
  at::Tensor x = input.is_privateuseone()
                     ? materialize(input, Access::Read, "a compiled graph needed its inputs")
                     : input;
  TORCH_CHECK(x.numel() == 0 || x.storage().data() != nullptr,
              "a compiled graph got a tensor that has no memory");
  if (x.device() != engine_.memory) x = x.to(engine_.memory);  // a 0-dim cpu tensor
  if (x.is_complex()) x = runtime::parts_of(x.resolve_conj());
  if (Window::exists(x, engine_)) return x;
  runtime::counters().copied_bytes += static_cast<int64_t>(x.nbytes());
  profile::time_copy(engine_, profile::Kind::Copy, "an input of a compiled graph", x,
                     [&] { x = x.clone(); });
  return x;
}

// The mutated inputs that the graph may write: those that have the output's layout, and whose
// memory no other input is in.
runtime::Donations CompiledGraph::offer_inputs(const std::vector<at::Tensor>& inputs,
                                               const std::vector<at::Tensor>& operands) const {
  if (mutations_.empty()) return {};
  const std::vector<bool> is_shared = find_overlaps(operands, engine_);
  runtime::Donations offered;
  for (const auto& [input, output, order] : mutations_) {
    const at::Tensor& x = operands[input];
    const c10::Storage& own = inputs[input].is_privateuseone()
                                  ? lazy_storage(inputs[input]).buffer()
                                  : inputs[input].storage();
    const Window window(x, engine_);
    if (x.numel() != 0 && x.storage().is_alias_of(own) && !is_shared[input] &&
        window.start == x.const_data_ptr() && window.count == x.numel() &&
        runtime::has_strides(x, strides_in_order(x.sizes(), order))) {
      offered.push_back({input, output});
    }
  }
  return offered;
}

// `operand` is the input in the engine's memory, and may be a copy.
uint64_t CompiledGraph::stamp_of(size_t index, const at::Tensor& input, const at::Tensor& operand) {
  if (input.is_privateuseone()) {
    LazyStorage& storage = lazy_storage(input);
    return operand.storage().is_alias_of(storage.buffer()) ? storage.stamp() : 0;
  }
  if (stamps_.empty() || input.is_inference() || !operand.is_same(input)) return 0;
  const std::lock_guard lock(mutex_);
  return stamps_[index].of(input);
}

// An input that the graph did not write in place gets its new contents from an output.
void CompiledGraph::finish_mutations(const std::vector<at::Tensor>& inputs,
                                     const std::vector<c10::Storage>& outputs) const {
  for (const auto& [index, output, order] : mutations_) {
    const at::Tensor& input = inputs[index];
    if (input.is_privateuseone()) {
      lazy_storage(input).note_change();
    } else {
      NativeStamp::note_change(input);
    }
    if (!outputs[output]) continue;
    const runtime::PlainDispatch plain;
    input.copy_(runtime::tensor_on(outputs[output], input.dtype(), input.sizes(),
                                   strides_in_order(input.sizes(), order)));
  }
}

std::vector<c10::Storage> CompiledGraph::compute(const std::vector<at::Tensor>& inputs,
                                                 const std::vector<int64_t>& symbols) {
  check_not_in_bad_fork();
  const graph::Graph& graph = plans_->graph();
  if (graph.outputs.empty()) return {};  // it only returns views of its inputs
  for (const Mutation& mutation : mutations_) {
    const at::Tensor& input = inputs[mutation.input];
    if (input.is_privateuseone())
      materialize(input, Access::Write, "a compiled graph wrote its input");
  }
  std::vector<at::Tensor> operands;
  std::vector<void*> addresses;
  std::vector<uint64_t> stamps;
  for (const at::Tensor& input : inputs) {
    const Window window(operands.emplace_back(in_engine_memory(input)), engine_);
    addresses.push_back(const_cast<void*>(window.start));  // NOLINT(*-const-cast)
    stamps.push_back(stamp_of(stamps.size(), input, operands.back()));
  }
  for (const Mutation& mutation : mutations_) stamps[mutation.input] = 0;
  std::vector<int64_t> draws;
  while (draws.size() < graph.scalars.size()) {
    const auto [seed, offset] = next_draw(device_);
    draws.insert(draws.end(), {static_cast<int64_t>(seed), static_cast<int64_t>(offset)});
  }
  runtime::Donations offered = offer_inputs(inputs, operands);
  GraphCall call(operands, symbols, engine_);
  std::optional<Flags> early;
  if (early_checks_) {
    explanation::Preparation work;
    const auto checks = early_checks_->get(call, {}, {}, work);
    c10::Storage failed = checks->run(addresses, draws, {}).outputs[0];
    early.emplace(failed);
    if (holds_writes_) {
      addresses.push_back(failed.mutable_data());
      operands.push_back(
          runtime::tensor_on(std::move(failed), caffe2::TypeMeta::Make<bool>(), 1, 1));
      call.describe(operands.back(), engine_);
      stamps.push_back(0);
    }
  }
  // A call that raises must leave its inputs as they were.
  if (!offered.empty() && !graph.checks.empty() && !holds_writes_ &&
      !(early && early->are_clear())) {
    offered.clear();
  }
  explanation::Preparation work;
  const auto executable = plans_->get(call, offered, stamps, work);
  const RunSites sites{.ops = sites_, .symbols = symbols, .is_backward = is_in_backward()};
  auto [outputs, status] = run_or_make_room(engine_, *executable, [&] {
    return executable->run(addresses, draws, stamps, {}, nullptr, sites);
  });
  if (const auto line = explanation::user_line()) {
    explanation::add_graph(*line, "torch.compile's graph ended", work, *executable);
  }
  if (status && !(early && early->are_clear()))
    raise_any_failure(*executable, status, outputs.size());
  if (device_.is_privateuseone()) {
    for (c10::Storage& output : outputs) {
      if (output) output = adopt_buffer(device_.index(), std::move(output));
    }
  }
  finish_mutations(inputs, outputs);
  return std::move(outputs);
}

std::vector<at::Tensor> CompiledGraph::run(std::vector<at::Tensor> inputs,
                                           const std::vector<int64_t>& symbols) {
  const NativeWork work(device_);
  const std::vector<c10::Storage> outputs = compute(inputs, symbols);
  std::vector<at::Tensor> results;
  for (const Return& view : returns_) {
    c10::Storage storage;
    int64_t offset = view.offset.evaluate(symbols);
    bool is_conj = view.conjugates;
    if (view.base < inputs.size()) {
      const at::Tensor base = with_strides(inputs[view.base], evaluate(view.base_strides, symbols));
      storage = base.storage();
      offset += base.storage_offset() * base.element_size() /
                static_cast<int64_t>(c10::elementSize(view.dtype));
      is_conj = is_conj != base.is_conj();
    } else {
      storage = outputs[view.base - inputs.size()];
    }
    results.push_back(runtime::tensor_on(std::move(storage), c10::scalarTypeToTypeMeta(view.dtype),
                                         evaluate(view.sizes, symbols),
                                         evaluate(view.strides, symbols), offset));
    if (is_conj) results.back()._set_conj(true);
  }
  return results;
}

}  // namespace torch_ort::backend
