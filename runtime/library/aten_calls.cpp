// Whole calls of PyTorch's ops (runtime/graph/aten_call.h), made through the dispatcher.

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/jit/runtime/operator.h>

#include <unordered_map>

#include "runtime/aten/boxed_calls.h"
#include "runtime/aten/complex.h"
#include "runtime/aten/generators.h"
#include "runtime/aten/math_settings.h"
#include "runtime/aten/operators.h"
#include "runtime/aten/types.h"
#include "runtime/graph/kernel_call.h"
#include "runtime/graph/ops.h"
#include "runtime/library/family.h"

namespace torch_ort::runtime::library {
namespace {

using namespace graph;
using Kind = AtenCall::Slot::Kind;

constexpr std::string_view kOnGpu = "on_gpu";

// A plan's tensors have the strides that suited the planner. `x` is a real one.
at::Tensor in_form(at::Tensor x, const TensorForm& form, c10::Device memory) {
  if (!form.is_on_host) x = x.to(memory);  // it may be one of the run's scalars
  if (!form.order.empty()) {
    Ints order = form.order;
    if (form.is_complex) order.push_back(std::ssize(order));
    x = x.permute(order).contiguous().permute(inverse_permutation(order));
  }
  if (!form.is_complex) return x;
  x = from_parts(can_be_complex(x) ? x : x.clone(at::MemoryFormat::Contiguous));
  x._set_conj(form.is_conj);
  return x;
}

// Gives each argument of a node the form that the op's schema asks for.
class Unpacker {
 public:
  Unpacker(const Call& call, c10::Device memory)
      : call_(call),
        kernel_(kernel_call_of(call.node)),
        memory_(memory),
        operand_(call.operands.begin()),
        sizes_(call.node.sizes.begin()) {}

  c10::IValue next(const AtenCall::Slot& slot, c10::TypePtr type) {
    if (slot.kind == Kind::None && type == c10::TensorType::get()) return at::Tensor();
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    const auto to_scalar = [](auto number) { return at::Scalar(number); };
    switch (slot.kind) {
      case Kind::None: return {};
      case Kind::Tensor: return tensor();
      case Kind::Number: return number(operand_++->item(), slot.dtype, type);
      case Kind::Literal:
      case Kind::Real: return number(std::visit(to_scalar, slot.number()), slot.dtype, type);
      case Kind::Integer: return integer(sizes_++->front(), type);
      case Kind::Text: return slot.text;
      case Kind::Integers:
      case Kind::Tensors:
        if (type->kind() != c10::TypeKind::ListType) return complex_number(type);
        return list(slot, type->expectRef<c10::ListType>().getElementType());
    }
    internal_error("an argument is of no known kind");
  }

 private:
  at::Tensor tensor() {
    const at::Tensor& x = *operand_++;
    return kernel_ != nullptr ? in_form(x, kernel_->operands[tensors_++], memory_) : x.contiguous();
  }

  c10::IValue complex_number(const c10::TypePtr& type) {
    const auto real = operand_++->item<double>();
    return number(c10::complex<double>(real, operand_++->item<double>()), DType::Float64, type);
  }

  static c10::IValue number(at::Scalar value, DType dtype, const c10::TypePtr& type) {
    if (dtype == DType::Bool) value = value.toBool();
    if (type == c10::FloatType::get()) return value.toDouble();
    if (type == c10::TensorType::get()) return at::native::wrapped_scalar_tensor(value);
    return value;
  }

  c10::IValue integer(const Dim& size, const c10::TypePtr& type) const {
    const int64_t value = size.evaluate(call_.plan_sizes);
    return number(value, type == c10::BoolType::get() ? DType::Bool : DType::Int64, type);
  }

  c10::IValue list(const AtenCall::Slot& slot, const c10::TypePtr& item_type) {
    c10::impl::GenericList items(item_type);
    for (const bool is_present : slot.is_present)
      items.push_back(is_present ? tensor() : c10::IValue());
    if (slot.kind == Kind::Integers) {
      for (const Dim& size : *sizes_++) items.push_back(integer(size, item_type));
    }
    return items;
  }

  const Call& call_;
  const KernelCall* kernel_;
  c10::Device memory_;
  Tensors::const_iterator operand_;
  std::vector<Shape>::const_iterator sizes_;
  size_t tensors_ = 0;
};

c10::Device memory_of(const Call& call) {
  return call.node.find(kOnGpu) != nullptr ? c10::kCUDA : c10::kCPU;
}

torch::jit::Stack arguments_for(const c10::FunctionSchema& schema, const Call& call) {
  Unpacker unpacker(call, memory_of(call));
  torch::jit::Stack stack;
  for (const c10::Argument& formal : schema.arguments()) {
    stack.push_back(unpacker.next(call.node.call->slots[stack.size()], formal.type()));
    if (!is_generator(formal)) continue;
    stack.back() = library_generator(call.operands.end()[-2].item<int64_t>(),
                                     call.operands.back().item<int64_t>(), memory_of(call));
  }
  return stack;
}

// The form of an op that writes its results to further arguments. Those of a factory take the place
// of its dtype, layout, device and pinning.
std::optional<c10::OperatorHandle> find_out_form(const c10::FunctionSchema& plain) {
  const auto formals = std::span(plain.arguments())
                           .first(plain.arguments().size() -
                                  (plain.arguments().back().name() == "pin_memory" ? 4 : 0));
  const auto symbol = c10::Symbol::fromQualString(plain.name());
  for (const auto& candidate : torch::jit::getAllOperatorsFor(symbol)) {
    const std::vector<c10::Argument>& own = candidate->schema().arguments();
    if (!candidate->isC10Op() || own.size() != formals.size() + plain.returns().size()) continue;
    const auto agree = [](const c10::Argument& a, const c10::Argument& b) {
      return a.name() == b.name() && *a.type() == *b.type();
    };
    if (own[formals.size()].is_out() &&
        std::ranges::equal(formals, std::span(own).first(formals.size()), agree)) {
      return c10::Dispatcher::singleton().findSchema(candidate->schema().operator_name());
    }
  }
  return std::nullopt;
}

// Has the kernel write the results that have a place, which saves a copy of each.
bool try_out_form(const c10::OperatorHandle& op, const Call& call, torch::jit::Stack& stack) {
  const auto is_plain = [](const at::Tensor& x) { return !x.defined() || x.is_contiguous(); };
  if (call.placed.empty() || !std::ranges::all_of(call.placed, is_plain)) return false;
  thread_local std::unordered_map<std::string, std::optional<c10::OperatorHandle>> forms;
  const auto [entry, is_new] = forms.try_emplace(call.node.call->name);
  if (is_new) entry->second = find_out_form(op.schema());
  if (!entry->second) return false;
  const TensorTypes types = results_of(call.node);
  stack.resize(entry->second->schema().arguments().size() - types.size());
  for (size_t i = 0; i < types.size(); ++i) {
    const bool has_place = i < call.placed.size() && call.placed[i].defined();
    const at::TensorOptions options =
        at::dtype(scalar_type(types[i].dtype)).device(memory_of(call));
    stack.emplace_back(has_place ? call.placed[i].alias() : at::empty({0}, options));
  }
  call_boxed(*entry->second, stack);
  for (size_t i = 0; i < call.placed.size(); ++i) {
    if (!call.placed[i].defined()) continue;
    // Some kernels give their result the layout of their operand.
    const at::Tensor written = stack[i].toTensor();
    stack[i] = written.is_contiguous() ? call.placed[i] : written.clone();
  }
  return true;
}

// For a row of the op table, whose results are known to be as the node says. As the rule does, it
// computes half types in float32, for which every kernel exists.
Tensors call_in_place_of_body(const Call& call) {
  const AtenCall& aten = *call.node.call;
  const c10::OperatorHandle op = handle_of(aten.name);
  torch::jit::Stack stack = arguments_for(op.schema(), call);
  const bool has_halves = std::ranges::any_of(aten.result_dtypes, is_half);
  for (c10::IValue& argument : stack) {
    if (has_halves && argument.isTensor() && argument.toTensor().defined() &&
        at::isReducedFloatingType(argument.toTensor().scalar_type()))
      argument = argument.toTensor().to(at::kFloat);
  }
  // The default dtype, which some results have, may have changed since the op was recorded.
  const bool keeps_dtypes =
      !has_halves && scalar_type(aten.default_dtype) == c10::get_default_dtype_as_scalartype();
  if (!keeps_dtypes || !try_out_form(op, call, stack)) op.callBoxed(stack);
  Tensors results;
  for (const c10::IValue& returned : stack) {
    const at::ScalarType dtype = scalar_type(aten.result_dtypes[results.size()]);
    const at::Tensor& result = returned.toTensor();
    results.push_back(result.defined() ? result.to(dtype) : result);
  }
  return results;
}

// One run of a node that has no body.
class KernelStep {
 public:
  KernelStep(const Call& call, const KernelCall& kernel)
      : call_(call), kernel_(kernel), memory_(memory_of(call)) {
    const auto shapes = std::span(call.node.sizes).last(kernel.results.size());
    for (size_t i = 0; i < shapes.size(); ++i) {
      const TensorForm& form = kernel.results[i];
      const at::ScalarType part = scalar_type(kernel.result_dtypes[i]);
      Ints sizes = evaluate(shapes[i], call.plan_sizes);
      if (form.is_complex) sizes.pop_back();
      promises_.push_back({form.is_complex ? c10::toComplexType(part) : part, sizes, form.order});
    }
  }

  Tensors run() const {
    if (!kernel_.error) return compute();
    try {
      Tensors results = compute();
      kernel_.error->leave(nullptr);
      return results;
    } catch (const std::exception& error) {
      if (is_lack_of_memory(error)) throw;
      kernel_.error->leave(std::current_exception());
    }
    Tensors zeros;
    for (const Promise& promise : promises_) {
      if (promise.has_elements()) zeros.push_back(flat(allocate(promise).zero_(), promise));
    }
    return zeros;
  }

 private:
  // What the plan expects of a result.
  struct Promise {
    at::ScalarType dtype;
    Ints sizes;
    Ints order;

    bool has_elements() const { return c10::multiply_integers(sizes) != 0; }
  };

  // That is no failure of the op, and the caller may find room and try again.
  static bool is_lack_of_memory(const std::exception& error) {
    if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) return true;
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    if (own == nullptr) return dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    return own->msg().find("can't allocate memory") != std::string::npos;
  }

  at::Tensor allocate(const Promise& promise) const {
    const Ints strides = permuted(contiguous_strides(permuted(promise.sizes, promise.order)),
                                  inverse_permutation(promise.order));
    return at::empty_strided(promise.sizes, strides, at::device(memory_).dtype(promise.dtype));
  }

  at::Tensor flat(const at::Tensor& result, const Promise& promise) const {
    at::Tensor x = result.to(memory_).resolve_conj().resolve_neg();
    x = x.permute(promise.order).contiguous();
    if (x.is_complex()) x = parts_of(x);
    return x.view(-1);
  }

  at::Tensor as_promised(at::Tensor result, const Promise& promise) const {
    TORCH_CHECK(result.defined() && result.layout() == at::kStrided, kernel_.name,
                " did not give the dense tensor that its meta function promised");
    // Some results have the default dtype, which may have changed since the op was recorded.
    if (scalar_type(kernel_.default_dtype) != c10::get_default_dtype_as_scalartype())
      result = result.to(promise.dtype);
    TORCH_CHECK(result.scalar_type() == promise.dtype && result.sizes().equals(promise.sizes),
                kernel_.name, " gave a ", result.scalar_type(), " tensor of sizes ", result.sizes(),
                " where its meta function promised ", promise.dtype, " and ",
                at::IntArrayRef(promise.sizes),
                "; that function, or the op's fake kernel, is wrong");
    return result;
  }

  Tensors compute() const {
    const c10::OperatorHandle op = handle_of(kernel_.name);
    torch::jit::Stack stack = arguments_for(op.schema(), call_);
    auto written = promises_.begin();
    for (size_t i = 0; i < stack.size(); ++i) {
      if (op.schema().arguments()[i].alias_info() == nullptr) continue;
      const at::Tensor own = allocate(*written++);
      stack[i] = stack[i].toTensor().defined() ? own.copy_(stack[i].toTensor()) : own;
    }
    call_boxed(op, stack);
    Tensors results;
    for (size_t i = 0; i < promises_.size(); ++i) {
      const at::Tensor& result = stack[i].toTensor();
      if (!promises_[i].has_elements() && (!result.defined() || result.numel() == 0)) continue;
      // A kernel may return an operand or a tensor that it keeps, and the plan may write a result.
      const bool is_own = result.use_count() == 1 && result.has_storage() &&
                          result.storage().use_count() == 1 && result.storage().resizable();
      const at::Tensor checked = as_promised(result, promises_[i]);
      results.push_back(flat(is_own ? checked : checked.clone(), promises_[i]));
    }
    return results;
  }

  const Call& call_;
  const KernelCall& kernel_;
  c10::Device memory_;
  std::vector<Promise> promises_;
};

Tensors call_kernel(Call& call) {
  const KernelCall* kernel = kernel_call_of(call.node);
  return kernel != nullptr ? KernelStep(call, *kernel).run() : call_in_place_of_body(call);
}

}  // namespace

Family aten_calls(Hardware hardware) {
  const auto accept = [hardware](const Graph& /*graph*/, const Node& node,
                                 bool /*has_extras*/) -> std::optional<Attributes> {
    const AtenCall& call = *node.call;
    // Some of CUDA's kernels, such as the median's, refuse to run under deterministic algorithms.
    const bool is_faster = hardware.is_cpu
                               ? call.is_kernel_faster_on_cpu
                               : call.is_kernel_faster_on_gpu && !is_deterministic(node.settings);
    if (call.body && !is_faster) return std::nullopt;
    // Any CUDA kernel may wait for the GPU, which a capture does not allow.
    Attributes attributes;
    if (!hardware.is_cpu) attributes.emplace_back(plan::kNeedsHost, int64_t{1});
    if (hardware.is_gpu()) attributes.emplace_back(kOnGpu, int64_t{1});
    return attributes;
  };
  return {{{.op = Op::Aten, .allocates_result = true, .accept = accept}, call_kernel}};
}

}  // namespace torch_ort::runtime::library
