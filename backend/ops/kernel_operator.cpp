#include "backend/ops/kernel_operator.h"

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "backend/fork_safe_mutex.h"
#include "backend/lazy/arguments.h"
#include "runtime/aten/generators.h"

namespace torch_ort::backend {
namespace {

using enum c10::TypeKind;

// Like pointwise ops, these keep sizes, take any strides, and raise on no value.
constexpr std::array kPlainOps{"_fft_r2c", "_fft_c2r", "_fft_c2c", "mm",    "bmm",    "addmm",
                               "baddbmm",  "mv",       "addmv",    "dot",   "vdot",   "sum",
                               "mean",     "cumsum",   "flip",     "tril",  "triu",   "copy_",
                               "fill_",    "zero_",    "clone",    "polar", "complex"};
// In place, these do not read `self`.
constexpr std::array kOverwritingOps{"copy_", "fill_", "zero_"};

bool is_among(std::string_view name, std::span<const char* const> names) {
  return std::ranges::find(names, name) != names.end();
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto* optional = type->castRaw<c10::OptionalType>();
  return optional != nullptr ? optional->getElementType() : type;
}

// Whether a trace gives an argument of this type to the graph as an input. Nothing if a trace
// cannot hold the type.
std::optional<bool> is_lifted(const c10::TypePtr& given) {
  const c10::TypePtr type = without_optional(given);
  if (const auto* list = type->castRaw<c10::ListType>()) {
    const c10::TypeKind item = without_optional(list->getElementType())->kind();
    if (item == TensorType) return true;
    const bool holds_integers = item == IntType || item == BoolType;
    return holds_integers ? std::optional(false) : std::nullopt;
  }
  switch (type->kind()) {
    case TensorType:
    case NumberType:
    case FloatType: return true;
    case IntType:
    case BoolType:
    case StringType: return false;
    default: return std::nullopt;
  }
}

// PyTorch names the file that registered a kernel, and from Python perhaps "/dev/null".
bool has_compiled_kernel(const c10::OperatorHandle& handle, c10::Device memory) {
  const std::string table = "\n" + handle.dumpComputedTable();
  const size_t start = table.find(memory.is_cuda() ? "\nCUDA: " : "\nCPU: ");
  if (start == std::string::npos) return false;
  const std::string line = table.substr(start, table.find('\n', start + 1) - start);
  const auto has = [&](const char* text) { return line.find(text) != std::string::npos; };
  return std::ranges::any_of(std::array{".cpp:", ".cc:", ".cxx:", ".cu:", ".h:"}, has) &&
         !has("fallback]");
}

// Fills in the op's parameters, and what it writes.
bool read_arguments(KernelOperator& op, bool reads_self) {
  const std::vector<c10::Argument>& formals = op.handle.schema().arguments();
  op.arity = formals.size();
  for (size_t position = 0; position < formals.size(); ++position) {
    const c10::Argument& formal = formals[position];
    if (runtime::is_generator(formal)) {
      op.is_random = true;
      continue;
    }
    if (formal.alias_info() != nullptr || is_written(formal)) {
      const bool is_tensor = formal.type()->kind() == TensorType;
      if (!is_tensor || formal.alias_info() == nullptr || !is_written(formal)) return false;
      if (!formal.is_out() && position != 0) return false;
      op.written.push_back(position);
      if (formal.is_out() || !reads_self) continue;
    }
    const std::optional<bool> lifted = is_lifted(formal.type());
    if (!lifted) return false;
    op.parameters.push_back({position, *lifted, {}});
  }
  return true;
}

bool returns_only_its_results(const KernelOperator& op) {
  const std::vector<c10::Argument>& returns = op.handle.schema().returns();
  const auto is_result = [&](const c10::Argument& returned) {
    return returned.type()->kind() == TensorType &&
           (returned.alias_info() != nullptr) != op.written.empty();
  };
  return !returns.empty() && std::ranges::all_of(returns, is_result) &&
         (op.written.empty() || op.written.size() == returns.size());
}

std::unique_ptr<KernelOperator> describe(const c10::OperatorHandle& handle, c10::Device memory) {
  auto op = std::make_unique<KernelOperator>(handle);
  const std::string& qualified = handle.operator_name().name;
  const std::string base = op->is_builtin() ? qualified.substr(qualified.rfind(':') + 1) : "";
  const auto is_in_name = [&](const char* text) { return base.find(text) != std::string::npos; };
  if (!read_arguments(*op, !is_among(base, kOverwritingOps)) || !returns_only_its_results(*op) ||
      (handle.hasTag(at::Tag::nondeterministic_seeded) && !op->is_random) ||
      handle.hasTag(at::Tag::inplace_view) || is_in_name("as_strided") ||
      !has_compiled_kernel(handle, memory)) {
    return nullptr;
  }
  op->may_have_dynamic_sizes = handle.hasTag(at::Tag::dynamic_output_shape);
  op->is_pointwise = op->is_builtin() && handle.hasTag(at::Tag::pointwise) && !op->is_random;
  op->takes_any_strides = op->is_pointwise || is_among(base, kPlainOps);
  op->has_checks = !op->takes_any_strides;
  op->is_slow = is_in_name("linalg");
  op->keeps_sizes = op->takes_any_strides || (op->is_slow && !op->may_have_dynamic_sizes);
  return op;
}

}  // namespace

const KernelOperator* kernel_operator(const c10::OperatorHandle& handle, c10::Device memory) {
  using Operators = std::unordered_map<c10::OperatorName, std::unique_ptr<KernelOperator>>;
  static auto* const known = new std::array<Operators, 2>();  // traces may outlive static objects
  const std::lock_guard lock(fork_safe_mutex<KernelOperator>());
  const auto [entry, is_new] =
      known->at(memory.is_cuda() ? 1 : 0).try_emplace(handle.operator_name());
  if (is_new) entry->second = describe(handle, memory);
  return entry->second.get();
}

}  // namespace torch_ort::backend
