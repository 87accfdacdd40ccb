// torch.autocast("ort"), with the same lists of ops as CUDA.

#include "backend/device/autocast.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "backend/device/device.h"
#include "backend/lazy/arguments.h"
#include "backend/on_claim.h"

namespace torch_ort::backend {
namespace {

using at::autocast::is_eligible;

constexpr c10::DispatchKey kAutocast = c10::DispatchKey::AutocastPrivateUse1;

enum class Policy : uint8_t {
  LowerPrecision,
  Float32,
  Float32Result,  // through the op's own dtype argument, unless the caller gave one
  Widest,
};

// PyTorch's cache would make the cast of a weight a result of each call of a model. Left inside the
// graph, it is frozen, and so done once for all calls, as long as there is room for the copies.
bool is_left_to_executor(const at::Tensor& x, at::ScalarType dtype) {
  return !at::GradMode::is_enabled() && x.scalar_type() == at::kFloat && dtype != at::kFloat &&
         x.is_privateuseone() && !at::isTensorSubclassLike(x) &&
         tape_of(x).engine().traits().freezes_casts &&
         memory_use(x.device().index()).current <= 2 * runtime::kMostFrozenBytes;
}

void cast_tensors(const std::span<c10::IValue> arguments, at::ScalarType dtype) {
  for (c10::IValue& argument : arguments) {
    argument = map_tensors(std::move(argument), [&](const at::Tensor& tensor) {
      return is_left_to_executor(tensor, dtype) ? tensor.to(dtype)
                                                : at::autocast::cached_cast(dtype, tensor, kOrt);
    });
  }
}

template <Policy kPolicy>
void autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kAutocast);
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  at::ScalarType dtype =
      kPolicy == Policy::Float32 ? at::kFloat : at::autocast::get_autocast_dtype(kOrt);
  if (kPolicy == Policy::Widest) {
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(
          argument, [&](const at::Tensor& x) { dtype = at::autocast::prioritize(dtype, x, kOrt); });
    }
  }
  if (kPolicy != Policy::Float32Result) {
    cast_tensors(arguments, dtype);
  } else if (arguments.back().isNone() && is_eligible(arguments.front().toTensor(), kOrt)) {
    arguments.back() = at::kFloat;
  }
  op.callBoxed(stack);
}

// Its logarithms underflow in half precision.
void refuse_binary_cross_entropy(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false,
              "binary_cross_entropy and BCELoss are unsafe to autocast. Use "
              "binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid.");
}

template <Policy kPolicy>
void add(torch::Library& library, const std::string& name, const std::string& overload) {
  library.impl((overload.empty() ? name : name + "." + overload).c_str(),
               torch::CppFunction::makeFromBoxedFunction<&autocast<kPolicy>>());
}

// An op that its library autocasts on cpu or cuda gets a kernel from _foreign_autocast.py.
void pass_or_adopt(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  using enum c10::DispatchKey;
  static const auto adopt =
      c10::Dispatcher::singleton().findSchemaOrThrow("torch_ort::adopt_autocast", "");
  const bool has_rule =
      op.hasKernelForDispatchKey(AutocastCPU) || op.hasKernelForDispatchKey(AutocastCUDA);
  if (has_rule && !op.schema().name().starts_with("aten::") && adopt.hasKernelForDispatchKey(CPU)) {
    torch::jit::Stack names{op.schema().name(), op.schema().overload_name()};
    adopt.callBoxedForDispatchKey(CPU, names);
    return op.redispatchBoxed(keys, stack);
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kAutocast), stack);
}

IMPL_ON_CLAIM(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&pass_or_adopt>());
}

#define LOWER_PRECISION(name, ...) add<Policy::LowerPrecision>(m, #name, #__VA_ARGS__);
#define FLOAT32(name, ...) add<Policy::Float32>(m, #name, #__VA_ARGS__);
#define FLOAT32_RESULT(name, ...) add<Policy::Float32Result>(m, #name, #__VA_ARGS__);
#define FLOAT32_BY_SCHEMA(function, name, ...) add<Policy::Float32>(m, name, "");
#define WIDEST(name, ...) add<Policy::Widest>(m, #name, #__VA_ARGS__);

IMPL_ON_CLAIM(aten, AutocastPrivateUse1, m) {
  AT_FORALL_LOWER_PRECISION_FP(LOWER_PRECISION)
  AT_FORALL_FP32(FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(FLOAT32_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(FLOAT32_BY_SCHEMA)
  AT_FORALL_PROMOTE(WIDEST)
  m.impl("binary_cross_entropy",
         torch::CppFunction::makeFromBoxedFunction<&refuse_binary_cross_entropy>());
}

}  // namespace

void bypass_autocast() {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", kAutocast, __FILE__, 0);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.getNamespace() == "aten" && !op->hasKernelForDispatchKey(kAutocast)) {
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFallthrough());
    }
  }
}

}  // namespace torch_ort::backend
