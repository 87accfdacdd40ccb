#include "backend/device/checker.h"

#include "backend/engine/difference.h"
#include "backend/lazy/arguments.h"
#include "backend/lazy/late_operator.h"
#include "runtime/aten/boxed_calls.h"
#include "runtime/aten/complex.h"
#include "runtime/aten/memory.h"
#include "runtime/aten/streams.h"

namespace torch_ort::backend {
namespace {

using runtime::tensor_on;

c10::Storage duplicate(const Engine& engine, const c10::Storage& original, size_t bytes) {
  c10::Storage copy = engine.allocate(bytes);
  const at::Tensor contents = runtime::bytes_of(copy, static_cast<int64_t>(bytes));
  original ? contents.copy_(runtime::bytes_of(original, contents.numel())) : contents.zero_();
  return copy;
}

}  // namespace

// A storage that a pending op has written already has a shadow, so a new one is up to date.
Checker::Shadow& Checker::shadow_of(const at::Tensor& tensor) {
  LazyStorage& storage = lazy_storage(tensor);
  const auto [entry, is_new] = indices_.emplace(&storage, shadows_.size());
  if (is_new) {
    shadows_.push_back({c10::intrusive_ptr<LazyStorage>::reclaim_copy(&storage),
                        duplicate(engine_, storage.buffer(), storage.bytes),
                        c10::toRealValueType(tensor.scalar_type())});
  }
  return shadows_[entry->second];
}

at::Tensor Checker::reference(const at::Tensor& tensor) {
  return tensor.is_privateuseone() ? tensor_on(shadow_of(tensor).copy, tensor) : tensor;
}

// Returns nothing if the op failed a check, which the real read will raise.
std::vector<at::Tensor> Checker::run_alone(const OpCall& call) {
  const auto stand_in = [&](const at::Tensor& tensor) {
    if (!tensor.is_privateuseone()) return tensor;
    const c10::Storage& values = shadow_of(tensor).copy;
    const c10::Storage storage(c10::Storage::use_byte_size_t(), values.nbytes(),
                               new_data_ptr(tensor.device().index(), values.nbytes()));
    lazy_storage(storage).exchange_buffer(duplicate(engine_, values, values.nbytes()));
    return tensor_on(storage, tensor);
  };
  std::vector<c10::IValue> arguments;
  for (const c10::IValue& argument : call.arguments)
    arguments.push_back(map_tensors(argument, stand_in));
  std::vector<at::Tensor> results;
  for (const at::Tensor& result : call.results) results.push_back(stand_in(result));
  single_ops_.record({call.op, arguments, results, call.settings, call.draw});
  single_ops_.flush("TORCH_ORT_CHECK runs each op alone");
  for (at::Tensor& result : results) {
    if (lazy_storage(result).origin.fault() != nullptr) return {};
    result = tensor_on(lazy_storage(result).buffer(), result);
  }
  return results;
}

// Returns false if PyTorch has no kernel for the op in this memory.
bool Checker::run_in_pytorch(const OpCall& call) {
  const c10::OperatorHandle handle = handle_of(call.op.name);
  torch::jit::Stack stack;
  for (const c10::IValue& argument : call.arguments.slice(0, handle.schema().arguments().size())) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor& x) { return reference(x); }));
  }
  try {
    runtime::call_boxed(handle, stack);
  } catch (const c10::NotImplementedError&) {
    return false;
  }
  for (size_t i = 0; i < stack.size(); ++i) {
    if (call.results[i].numel() != 0) reference(call.results[i]).copy_(stack[i].toTensor());
  }
  return true;
}

void Checker::check_op(const OpCall& call) {
  if (const aten_ops::Operator* row = row_of_items(call.op)) {
    for (size_t item = 0; item < call.results.size(); ++item) {
      check_op({*row, call.arguments.slice(item * row->arity, row->arity),
                call.results.subspan(item, 1), call.settings});
    }
    return;
  }
  const runtime::PlainDispatch plain;
  const runtime::OnDefaultStream stream(engine_.memory);
  const std::vector<at::Tensor> alone = run_alone(call);
  if (alone.empty()) return;
  const bool has_reference = !call.op.is_random && run_in_pytorch(call);
  for (size_t i = 0; i < alone.size(); ++i) {
    shadow_of(call.results[i]).last_writer = call.op.name;
    if (has_reference) {
      report(c10::str(call.op.name, " differs from PyTorch"), alone[i], reference(call.results[i]));
    } else {
      reference(call.results[i]).copy_(alone[i]);
    }
  }
}

void Checker::check_graph() {
  for (const auto& [storage, copy, dtype, last_writer] : shadows_) {
    if (last_writer.empty() || !storage->referenced || !storage->buffer()) continue;
    if (storage->origin.fault() != nullptr) continue;
    const auto type = c10::scalarTypeToTypeMeta(dtype);
    const auto count = static_cast<int64_t>(storage->bytes / type.itemsize());
    report(c10::str("each op agrees with PyTorch alone, but in their graph the result of ",
                    last_writer, " differs"),
           tensor_on(storage->buffer(), type, count, 1), tensor_on(copy, type, count, 1));
  }
}

void Checker::report(const std::string& what, const at::Tensor& actual,
                     const at::Tensor& expected) {
  if (has_reported_) return;
  if (actual.is_complex())
    return report(what, runtime::parts_of(actual), runtime::parts_of(expected));
  if (const auto difference = describe_difference(actual, expected)) {
    has_reported_ = true;
    TORCH_WARN("TORCH_ORT_CHECK: ", what, " in ", *difference);
  }
}

void Checker::forget() {
  indices_.clear();
  shadows_.clear();
  has_reported_ = false;
}

}  // namespace torch_ort::backend
