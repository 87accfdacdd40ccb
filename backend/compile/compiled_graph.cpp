#include "backend/compile/compiled_graph.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>

#include "backend/device/allocator.h"
#include "backend/device/device.h"
#include "backend/device/generator.h"
#include "backend/engine/settings.h"
#include "runtime/aten_memory.h"
#include "runtime/aten_types.h"
#include "runtime/graph/rewrite.h"
#include "runtime/graph/strided.h"

namespace torch_ort::backend {

using graph::evaluate;

namespace {

constexpr size_t kCachedShapes = 256;

Engine& choose_engine(c10::Device device, const std::string& requested) {
  const c10::Device memory =
      device.is_privateuseone() ? tape_of(device.index()).engine().memory : device;
  TORCH_CHECK(memory.is_cpu() || memory.is_cuda(), "torch_ort cannot compile for tensors on ",
              device);
  // A model on a GPU has parts on the CPU, such as the arithmetic on a changing Python float.
  if (!requested.empty() && !(requested == "cuda" && device.is_cpu())) {
    TORCH_CHECK_VALUE((requested == "cuda") == memory.is_cuda(), "the executor '", requested,
                      "' cannot run a graph whose tensors are in ", memory, " memory");
    return engine_for(requested, memory.index());
  }
  if (device.is_privateuseone()) return tape_of(device.index()).engine();
  if (memory.is_cuda()) return engine_for("cuda", memory.index());
  const std::string& preferred = settings().executor;
  return engine_for(preferred.empty() || preferred == "cuda" ? "cpu" : preferred, 0);
}

bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % runtime::kBufferAlignment == 0;
}

// The memory that a graph reads a tensor from: just its own elements if it can, else its storage.
struct Window {
  explicit Window(const at::Tensor& x) {
    if (x.is_non_overlapping_and_dense() && is_aligned(x.const_data_ptr())) {
      start = x.const_data_ptr();
      count = x.numel();
    } else {
      start = x.storage().data();
      count = static_cast<int64_t>(x.storage().nbytes() / x.itemsize());
      offset = x.storage_offset();
    }
  }

  const void* start;
  int64_t count;
  int64_t offset = 0;
};

// FX works out a view's strides from those that it expects of the base.
at::Tensor with_strides(const at::Tensor& x, const graph::Ints& strides) {
  if (runtime::has_strides(x, strides)) return x;
  return at::empty_strided(x.sizes(), strides, x.options()).copy_(x);
}

}  // namespace

CompiledGraph::CompiledGraph(const c10::intrusive_ptr<FxLowering>& lowering,
                             const c10::IValue& returns, c10::Device device,
                             const std::string& executor, bool freeze)
    : ops_(lowering->ops()),
      graph_(lowering->finish()),
      device_(device),
      engine_(choose_engine(device, executor)),
      seen_(freeze ? graph_.inputs.size() : 0),
      bound_(kCachedShapes) {
  for (const c10::IValue& entry : returns.toTupleRef().elements()) {
    const auto& fields = entry.toTupleRef().elements();
    returns_.push_back({static_cast<size_t>(fields[0].toInt()), fields[1].toScalarType(),
                        parse_shape(fields[2]), parse_shape(fields[3]), parse_dim(fields[4]),
                        parse_shape(fields[5])});
  }
}

at::Tensor CompiledGraph::in_engine_memory(const at::Tensor& input) const {
  at::Tensor x = input.is_privateuseone()
                     ? materialize(input, Access::Read, "a compiled graph needed its inputs")
                     : input;
  if (x.device() != engine_.memory) x = x.to(engine_.memory);  // a 0-dim cpu tensor
  return x.is_neg() || !is_aligned(Window(x).start) ? x.clone() : x;
}

std::shared_ptr<const CompiledGraph::Bound> CompiledGraph::bind(
    const std::vector<at::Tensor>& inputs, const std::vector<int64_t>& symbols,
    explanation::Preparation& work) {
  std::vector<int64_t> key = symbols;
  for (const at::Tensor& x : inputs) {
    const Window window(x);
    key.insert(key.end(), {window.count, window.offset, static_cast<int64_t>(x.scalar_type())});
    key.insert(key.end(), x.sizes().begin(), x.sizes().end());
    key.insert(key.end(), x.strides().begin(), x.strides().end());
  }
  const std::lock_guard lock(mutex_);
  if (const auto* cached = bound_.find(key)) return *cached;

  RECORD_FUNCTION("torch_ort::lower", c10::ArrayRef<const c10::IValue>());
  work.start_lowering();
  graph::Builder g;
  graph::Values values;
  for (const at::Tensor& x : inputs) {
    const auto& [dtype, shape] = graph_[graph_.inputs[values.size()]].type;
    TORCH_CHECK(
        x.sizes() == evaluate(shape, symbols) && x.scalar_type() == runtime::scalar_type(dtype),
        "a compiled graph got a ", x.scalar_type(), " tensor of sizes ", x.sizes(),
        " where tracing promised ", runtime::scalar_type(dtype), " and ",
        at::IntArrayRef(evaluate(shape, symbols)),
        "; if it comes from a custom op, that op's fake kernel is wrong");
    const Window window(x);
    const graph::Layout layout{x.sizes().vec(), x.strides().vec(), window.offset};
    values.push_back(read_strided(g.input({dtype, memory_shape(layout, window.count)}), layout));
  }
  for (const graph::Value output : splice(g, graph_, values, graph::bind_symbols(symbols))) {
    g.output(output);
  }
  Executable executable(engine_, std::move(g).finish());
  auto early_checks = EarlyChecks::of(engine_, *executable.graph());
  work.finish_lowering(ops_);
  return bound_.insert(std::move(key), std::make_shared<const Bound>(std::move(executable),
                                                                     std::move(early_checks)));
}

// `operand` is the input in the engine's memory, and may be a copy.
uint64_t CompiledGraph::stamp_of(size_t index, const at::Tensor& input, const at::Tensor& operand) {
  if (input.is_privateuseone()) {
    LazyStorage& storage = lazy_storage(input);
    return operand.storage().is_alias_of(storage.buffer()) ? storage.stamp() : 0;
  }
  if (seen_.empty() || input.is_inference() || !operand.is_same(input)) return 0;
  const std::lock_guard lock(mutex_);
  Seen& seen = seen_[index];
  if (!seen.tensor || seen.tensor->_unsafe_get_target() != input.unsafeGetTensorImpl() ||
      seen.version != input._version()) {
    seen.tensor.emplace(input.getIntrusivePtr());
    seen.version = input._version();
    seen.stamp = new_stamp();
  }
  return seen.stamp;
}

std::vector<c10::Storage> CompiledGraph::compute(const std::vector<at::Tensor>& inputs,
                                                 const std::vector<int64_t>& symbols) {
  check_not_in_bad_fork();
  if (graph_.outputs.empty()) return {};  // it only returns views of its inputs
  std::vector<at::Tensor> operands;
  std::vector<void*> addresses;
  std::vector<uint64_t> stamps;
  for (const at::Tensor& input : inputs) {
    const Window window(operands.emplace_back(in_engine_memory(input)));
    addresses.push_back(const_cast<void*>(window.start));  // NOLINT(*-const-cast): only read
    stamps.push_back(stamp_of(stamps.size(), input, operands.back()));
  }
  std::vector<int64_t> draws;
  while (draws.size() < graph_.scalars.size()) {
    const auto [seed, offset] = next_draw(device_);
    draws.insert(draws.end(), {static_cast<int64_t>(seed), static_cast<int64_t>(offset)});
  }
  explanation::Preparation work;
  const auto bound = bind(operands, symbols, work);
  const auto& [executable, early_checks] = *bound;
  std::optional<EarlyChecks::Answer> answer;
  if (early_checks) answer.emplace(early_checks->start(addresses, draws));
  auto [outputs, status] = executable.run(addresses, draws, stamps);
  if (const auto line = explanation::user_line()) {
    explanation::add_graph(*line, explanation::summarize(ops_), "torch.compile's graph ended", work,
                           executable);
  }
  if (status && !(answer && answer->passed())) {
    // Nothing tells us when a cpu or cuda tensor is read, so a failed check is raised now.
    Verdict verdict(executable.graph(), status, {});
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (const graph::Check* fault = verdict.fault(i)) raise(*fault);
    }
  }
  if (device_.is_privateuseone()) {
    for (c10::Storage& output : outputs) output = adopt_buffer(device_.index(), std::move(output));
  }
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
    if (view.base < inputs.size()) {
      const at::Tensor base = with_strides(inputs[view.base], evaluate(view.base_strides, symbols));
      storage = base.storage();
      offset += base.storage_offset();
    } else {
      storage = outputs[view.base - inputs.size()];
    }
    results.push_back(runtime::tensor_on(std::move(storage), c10::scalarTypeToTypeMeta(view.dtype),
                                         evaluate(view.sizes, symbols),
                                         evaluate(view.strides, symbols), offset));
  }
  return results;
}

}  // namespace torch_ort::backend
