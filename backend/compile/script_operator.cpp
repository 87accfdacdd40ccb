// Runs an ort::graph node. torch_ort/_torchscript.py traces its subgraph, for each kind of
// arguments, into the FX graphs that torch.compile's backend takes.

#include <ATen/autocast_mode.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <sstream>

#include "backend/engine/stats.h"
#include "backend/ops/dispatch.h"

namespace torch_ort::backend {
namespace {

namespace jit = torch::jit;
using Tensors = std::vector<at::Tensor>;

constexpr size_t kCallsPerNode = 64;

Tensors tensors_in(const jit::Stack& values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

// A copy of the values, with other tensors.
jit::Stack with_tensors(jit::Stack values, const std::function<at::Tensor()>& next) {
  for (c10::IValue& value : values) {
    if (value.isList()) value = value.toList().copy();
    value = map_tensors(std::move(value), [&](const at::Tensor& /*old*/) { return next(); });
  }
  return values;
}

jit::Stack with_tensors(jit::Stack values, const Tensors& tensors) {
  return with_tensors(std::move(values), [&, i = size_t{0}]() mutable { return tensors.at(i++); });
}

jit::Stack without_tensors(jit::Stack values) {
  return with_tensors(std::move(values), [] { return at::detail::empty_meta({}, at::kByte); });
}

// A subgraph as a function of tensors. Its other arguments and results are constants.
class ScriptCall : public torch::CustomClassHolder {
 public:
  ScriptCall(jit::Code code, const jit::Stack& arguments)
      : code_(std::move(code)), arguments_(without_tensors(arguments)) {}

  int64_t id() const { return id_; }

  Tensors interpret(const Tensors& tensors) {
    jit::Stack stack = with_tensors(arguments_, tensors);
    jit::InterpreterState(code_).run(stack);
    std::call_once(has_results_, [&] { results_ = without_tensors(stack); });
    return tensors_in(stack);
  }

  jit::Stack results(const Tensors& tensors) const { return with_tensors(results_, tensors); }

 private:
  static inline std::atomic<int64_t> count_ = 0;

  const int64_t id_ = count_++;
  jit::Code code_;
  jit::Stack arguments_;
  jit::Stack results_;
  std::once_flag has_results_;
};

void describe(std::ostream& key, const c10::IValue& value) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) describe(key << "[", item);
  } else if (!value.isTensor()) {
    key << value;
  } else if (const at::Tensor& x = value.toTensor(); x.defined()) {
    key << x.toString() << x.device() << x.sizes() << x.requires_grad() << x.is_conj()
        << x.is_neg();
    if (x.layout() == at::kStrided) key << x.strides();
  }
  key << ";";
}

// All that a trace depends on.
std::string key_of(const jit::Stack& arguments) {
  std::ostringstream key;
  key << c10::GradMode::is_enabled() << c10::get_default_dtype_as_scalartype();
  for (const auto device : {at::kCPU, at::kCUDA, at::kPrivateUse1}) {
    key << at::autocast::is_autocast_enabled(device) << at::autocast::get_autocast_dtype(device);
  }
  for (const c10::IValue& argument : arguments) describe(key, argument);
  return key.str();
}

class GraphNode {
 public:
  explicit GraphNode(const jit::Node& node) : arity_(node.inputs().size()) {
    const auto graph = node.g(c10::attr::Subgraph)->copy();
    // Tracing takes real tensors only as arguments.
    for (jit::Node* each : graph->nodes()) {
      if (each->kind() != c10::prim::Constant) continue;
      const auto constant = jit::toIValue(each->output());
      if (!constant || tensors_in({*constant}).empty()) continue;
      each->output()->replaceAllUsesWith(graph->addInput()->setType(each->output()->type()));
      constants_.push_back(*constant);
    }
    code_ = jit::Code(graph, "ort::graph");
  }

  void run(jit::Stack& stack) {
    jit::Stack values = jit::pop(stack, arity_);
    values.insert(values.end(), constants_.begin(), constants_.end());
    if (const auto call = call_for(values)) {
      static const auto op =
          c10::Dispatcher::singleton().findSchemaOrThrow("torch_ort::run_script", "");
      jit::Stack boxed{call, tensors_in(values)};
      op.callBoxed(boxed);
      values = call->results(boxed.front().toTensorVector());
    } else {
      check_fallback_allowed("ort::graph");
      jit::InterpreterState(code_).run(values);
      count_fallback("ort::graph");
    }
    std::ranges::move(values, std::back_inserter(stack));
  }

 private:
  // Null once the arguments have changed too often for tracing to pay.
  c10::intrusive_ptr<ScriptCall> call_for(const jit::Stack& arguments) {
    const std::string key = key_of(arguments);
    const std::lock_guard lock(mutex_);
    if (const auto found = calls_.find(key); found != calls_.end()) return found->second;
    if (calls_.size() == kCallsPerNode) return {};
    return calls_[key] = c10::make_intrusive<ScriptCall>(code_, arguments);
  }

  size_t arity_;
  jit::Stack constants_;
  jit::Code code_;
  std::mutex mutex_;
  std::map<std::string, c10::intrusive_ptr<ScriptCall>> calls_;
};

jit::Operation make_operation(const jit::Node* node) {
  return [state = std::make_shared<GraphNode>(*node)](jit::Stack& stack) { state->run(stack); };
}

const jit::RegisterOperators kRegistered({jit::Operator(c10::Symbol::fromQualString("ort::graph"),
                                                        make_operation,
                                                        c10::AliasAnalysisKind::CONSERVATIVE)});

TORCH_LIBRARY_FRAGMENT(torch_ort, m) {
  m.class_<ScriptCall>("ScriptCall")
      .def("id", &ScriptCall::id)
      .def("interpret", &ScriptCall::interpret);
  m.def(
      "run_script(__torch__.torch.classes.torch_ort.ScriptCall call, Tensor[] tensors) -> "
      "Tensor[]");
}

}  // namespace
}  // namespace torch_ort::backend
