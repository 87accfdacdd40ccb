#include "backend/compile/fx_lowering.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>

#include <map>

#include "aten_ops/lowering.h"
#include "aten_ops/outputs.h"
#include "backend/compile/engine_choice.h"
#include "backend/ops/dispatch.h"
#include "backend/ops/kernel_operator.h"
#include "runtime/aten/memory.h"
#include "runtime/aten/types.h"
#include "runtime/graph/kernel_call.h"
#include "runtime/graph/strided.h"

namespace torch_ort::backend {

using namespace aten_ops;

namespace {

c10::ArrayRef<c10::IValue> elements(const c10::IValue& tuple) {
  return tuple.toTupleRef().elements().asArrayRef();
}

bool has_tag(const c10::IValue& operand, std::string_view tag) {
  return operand.isTuple() && elements(operand)[0].toStringView() == tag;
}

TensorForm parse_form(const c10::IValue& form) {
  return {.is_complex = elements(form)[0].toBool(),
          .order = to_ints(parse_shape(elements(form)[1]))};
}

void add_forms(const c10::IValue& operand, bool has_order, std::vector<TensorForm>& forms) {
  if (has_tag(operand, "value")) {
    forms.push_back(parse_form(elements(operand)[2]));
    if (!has_order) forms.back().order.clear();
  } else if (has_tag(operand, "list")) {
    for (const c10::IValue& item : elements(operand).slice(1)) add_forms(item, has_order, forms);
  }
}

// The device has a kernel for the op, or PyTorch takes it apart into others.
bool may_be_lowered_by_device(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  return op.hasKernelForDispatchKey(Key::PrivateUse1) ||
         op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
         !(op.hasKernelForDispatchKey(Key::CPU) || op.hasKernelForDispatchKey(Key::CUDA));
}

at::Tensor meta_tensor(at::IntArrayRef sizes, at::IntArrayRef /*strides*/, at::ScalarType dtype,
                       at::Device /*device*/) {
  return at::detail::empty_meta(sizes, dtype);
}

}  // namespace

std::optional<TensorType> parse_type(const c10::IValue& type) {
  const auto dtype = runtime::find_dtype(elements(type)[0].toScalarType());
  if (!dtype) return std::nullopt;
  return TensorType{*dtype, parse_shape(elements(type)[1])};
}

Dim parse_dim(const c10::IValue& operand) {
  static const std::map<std::string_view, Dim::Kind> kinds{{"add", Dim::Kind::Add},
                                                           {"mul", Dim::Kind::Mul},
                                                           {"floordiv", Dim::Kind::FloorDiv},
                                                           {"min", Dim::Kind::Min},
                                                           {"max", Dim::Kind::Max}};
  if (!operand.isTuple()) return operand.toScalar().toLong();
  const auto parts = elements(operand);
  if (has_tag(operand, "symbol")) return Dim::symbol(parts[1].toInt());
  return Dim::combine(kinds.at(parts[0].toStringView()), parse_dim(parts[1]), parse_dim(parts[2]));
}

Shape parse_shape(const c10::IValue& operand) {
  if (!has_tag(operand, "list")) return {parse_dim(operand)};
  Shape shape;
  for (const c10::IValue& item : elements(operand).slice(1)) shape.push_back(parse_dim(item));
  return shape;
}

Values FxLowering::lower(const Operator& op, Call& call) { return aten_ops::lower(op, call); }

Value FxLowering::value(const c10::IValue& operand) {
  return {g_, static_cast<ValueId>(elements(operand)[1].toInt())};
}

Argument FxLowering::number(const c10::IValue& operand) {
  if (has_tag(operand, "number")) return PythonNumber{value(operand)};
  if (operand.isTuple()) return PythonNumber{g_.size(parse_dim(operand))};
  const at::Scalar scalar = operand.toScalar();
  const Number literal = operand.isDouble() ? Number(scalar.toDouble()) : Number(scalar.toLong());
  return PythonNumber{g_.constant(runtime::dtype_of(scalar.type()), literal)};
}

Argument FxLowering::argument(const c10::IValue& operand, const Parameter& parameter) {
  if (operand.isNone()) return {};
  if (has_tag(operand, "value")) return value(operand);
  if (has_tag(operand, "complex")) {
    return OptionalValues{g_.constant(DType::Float64, elements(operand)[1].toDouble()),
                          g_.constant(DType::Float64, elements(operand)[2].toDouble())};
  }
  if (has_tag(operand, "list")) {
    if (!parameter.lifted) return parse_shape(operand);
    OptionalValues values;
    for (const c10::IValue& item : elements(operand).slice(1)) {
      values.push_back(value_of(argument(item, parameter)));
    }
    return values;
  }
  if (parameter.lifted) return number(operand);
  if (has_tag(operand, "number")) throw SymbolicSize();
  if (operand.isDouble()) return operand.toDouble();
  if (operand.isString()) return operand.toStringRef();
  return parse_dim(operand);
}

std::vector<Argument> FxLowering::arguments(const Operator& op, const c10::IValue& operands) {
  std::vector<Argument> all(op.arity);
  for (const Parameter& parameter : op.parameters) {
    all[parameter.position] = argument(elements(operands)[parameter.position], parameter);
  }
  if (op.is_random) all.insert(all.end(), {g_.scalar(DType::Int64), g_.scalar(DType::Int64)});
  return all;
}

// The argument that an eager call would have, with meta tensors and the symbols' hints.
c10::IValue FxLowering::example(const c10::IValue& operand, const c10::TypePtr& type) {
  if (operand.isNone()) return operand;
  if (const auto optional = type->cast<c10::OptionalType>()) {
    return example(operand, optional->getElementType());
  }
  if (has_tag(operand, "number")) return example(elements(operand)[2], type);
  if (has_tag(operand, "value")) {
    const auto& [dtype, shape] = value(operand).type();
    return meta_tensor(evaluate(shape, hints_), {}, runtime::scalar_type(dtype), at::kMeta);
  }
  if (has_tag(operand, "list")) {
    const c10::TypePtr item_type = type->expectRef<c10::ListType>().getElementType();
    c10::impl::GenericList list(item_type);
    for (const c10::IValue& item : elements(operand).slice(1))
      list.push_back(example(item, item_type));
    return list;
  }
  const c10::IValue plain = operand.isTuple() ? parse_dim(operand).evaluate(hints_) : operand;
  if (type->kind() != c10::TypeKind::TensorType) return plain;
  return at::native::wrapped_scalar_tensor(plain.toScalar());
}

bool FxLowering::accepts(const Operator& op, c10::ArrayRef<c10::IValue> operands,
                         size_t result_count) {
  const runtime::PlainDispatch plain;
  const c10::FunctionSchema& schema = handle_of(op.name).schema();
  std::vector<c10::IValue> examples;
  for (size_t i = 0; i < operands.size(); ++i) {
    examples.push_back(example(operands[i], schema.arguments()[i].type()));
  }
  Outputs outputs(Variant::Functional, {}, at::kMeta, meta_tensor);
  if (!is_lowerable(op, examples)) return false;
  // More outputs than results would mean that the op writes one of its arguments.
  return op.infer == nullptr ||
         (op.infer(examples, outputs) && outputs.tensors().size() == result_count);
}

void FxLowering::note_op(const Operator& op, const c10::IValue& operands) {
  ops_.push_back(&op);
  OpSite& site = sites_.emplace_back();
  for (const c10::IValue& operand : elements(operands)) {
    if (has_tag(operand, "value")) site.add_shape(value(operand).shape());
  }
}

void FxLowering::note_line(const std::string& line) {
  while (sites_with_lines_ < sites_.size()) sites_[sites_with_lines_++].line = line;
}

std::optional<int64_t> FxLowering::input(const c10::IValue& type) {
  auto parsed = parse_type(type);
  if (!parsed) return std::nullopt;
  return g_.input(std::move(*parsed)).id();
}

std::optional<std::vector<int64_t>> FxLowering::call(const std::string& name,
                                                     const c10::IValue& operands,
                                                     const c10::IValue& result_types) {
  const Operator* op = find_operator(name);
  if (op == nullptr || !accepts(*op, elements(operands), elements(result_types).size()))
    return std::nullopt;
  std::vector<TensorType> results;
  for (const c10::IValue& type : elements(result_types)) {
    auto parsed = parse_type(type);
    if (!parsed || (is_float8(parsed->dtype) && !op->takes_float8)) return std::nullopt;
    results.push_back(std::move(*parsed));
  }
  g_.use_origin(static_cast<OpIndex>(ops_.size()));
  std::vector<int64_t> handles;
  try {
    Call call(g_, op->name, arguments(*op, operands), std::move(results),
              runtime::dtype_of(c10::get_default_dtype_as_scalartype()));
    for (const Value result : lower(*op, call)) handles.push_back(result.id());
  } catch (const SymbolicSize&) {
    return std::nullopt;
  }
  note_op(*op, operands);
  return handles;
}

std::optional<std::vector<int64_t>> FxLowering::call_kernel(const std::string& name,
                                                            const c10::IValue& operands,
                                                            const c10::IValue& results,
                                                            c10::Device device,
                                                            const std::string& executor) {
  const Engine& engine = choose_engine(device, executor);
  const KernelOperator* op =
      engine.traits().calls_kernels ? kernel_operator(handle_of(name), engine.memory) : nullptr;
  if (op == nullptr || !op->written.empty()) return std::nullopt;
  KernelCall kernel{
      {.name = name, .default_dtype = runtime::dtype_of(c10::get_default_dtype_as_scalartype())}};
  for (const c10::IValue& operand : elements(operands))
    add_forms(operand, !op->takes_any_strides, kernel.operands);
  TensorTypes types;
  for (const c10::IValue& result : elements(results)) {
    auto parsed = parse_type(elements(result)[0]);
    if (!parsed || is_float8(parsed->dtype)) return std::nullopt;
    types.push_back(std::move(*parsed));
    kernel.results.push_back(parse_form(elements(result)[1]));
  }
  const bool has_complex = std::ranges::any_of(kernel.operands, &TensorForm::is_complex) ||
                           std::ranges::any_of(kernel.results, &TensorForm::is_complex);
  if (device.is_privateuseone() && !has_complex && may_be_lowered_by_device(op->handle))
    return std::nullopt;
  g_.use_origin(static_cast<OpIndex>(ops_.size()));
  note_op(*op, operands);
  std::vector<int64_t> handles;
  for (const Value result :
       add_kernel_call(g_, std::move(kernel), arguments(*op, operands), types, op->has_checks)) {
    handles.push_back(result.id());
  }
  return handles;
}

void FxLowering::output(int64_t handle, std::vector<int64_t> order) {
  g_.output(transpose({g_, static_cast<ValueId>(handle)}, std::move(order)));
  ++output_count_;
}

void FxLowering::output_with_gaps(int64_t handle, const c10::IValue& strides) {
  const Value x{g_, static_cast<ValueId>(handle)};
  const Shape steps = parse_shape(strides);
  Dim extent = 1;
  for (int64_t axis = 0; axis < x.rank(); ++axis) extent += (x.size(axis) - 1) * steps[axis];
  g_.output(write_strided(full(g_, {x.dtype(), {max(extent, 0)}}, 0), x, steps, 0));
  ++output_count_;
}

void FxLowering::overwrite(int64_t input, int64_t handle, std::vector<int64_t> order) {
  mutations_.push_back({static_cast<size_t>(input), output_count_, order});
  output(handle, std::move(order));
}

}  // namespace torch_ort::backend
