#include "runtime/cpu/tiles/operations.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "runtime/cpu/tiles/patterns.h"
#include "runtime/graph/ensure.h"
#include "runtime/plan/own_products.h"

namespace torch_ort::runtime::cpu {
namespace {

using graph::DType;
using graph::Op;
using plan::Position;
using plan::Statement;
using Operands = Instruction::Operands;
using Role = Operation::Role;

constexpr int kNone = Instruction::kNone;

// Whether the result is a value of the narrow type, if the operands are.
bool stays_in_type(Op op, DType dtype) {
  if (op == Op::Neg || op == Op::Abs) return is_floating(dtype);
  constexpr std::array kExact{Op::Where, Op::Max, Op::Min, Op::Relu,
                              Op::Not,   Op::And, Op::Or,  Op::Xor};
  return is_predicate(op) || std::ranges::find(kExact, op) != kExact.end();
}

// It gives every statement a value. Those that nothing comes to read are never scheduled.
class Chooser {
 public:
  Chooser(const plan::Body& body, plan::BufferId status)
      : body_(body),
        status_(status),
        columns_(uint64_t{1} << (body.domain.axes.size() - 1)),
        rows_(columns_ >> 1),
        patterns_(body) {}

  Operations choose() && {
    for (const Statement& statement : body_.statements) values_.push_back(value_of(statement));
    for (const plan::Store& each : body_.stores) store(each);
    return std::move(made_);
  }

 private:
  Operation& at(int id) { return made_.list[id]; }

  int add(Role role, Run run, DType dtype, Operands operands, uint64_t varies = 0) {
    ensure(run != nullptr, "the CPU executor lacks an op for a type");
    const auto id = static_cast<int>(made_.list.size());
    Operation added{role, {.run = run, .result = id, .operands = operands}, varies, 0};
    for (const int operand : operands) {
      if (operand == kNone) continue;
      added.varies |= at(operand).varies;
      added.pass = std::max(added.pass, at(operand).pass);
    }
    added.instruction.form = {(added.varies & rows_) != 0, (added.varies & columns_) != 0};
    added.item_bytes = graph::info(register_type(dtype)).bytes;
    made_.list.push_back(added);
    return id;
  }

  int map(Run run, DType dtype, Operands operands) {
    const int id = add(Role::Value, run, dtype, operands);
    at(id).is_elementwise = true;
    return id;
  }

  static uint64_t varies_of(const Position& position) {
    uint64_t varies = 0;
    for (size_t axis = 0; axis < position.steps.size(); ++axis) {
      if (position.steps[axis] != 0) varies |= uint64_t{1} << axis;
    }
    return varies;
  }

  int with_access(int id, const Position& position, std::optional<plan::BufferId> buffer = {}) {
    at(id).instruction.access = static_cast<int>(made_.accesses.size());
    made_.accesses.push_back({buffer, position.offset, position.steps});
    made_.accesses.back().steps.resize(body_.domain.axes.size());
    return id;
  }

  int with_stream(int id, const Position& position, plan::BufferId buffer, DType dtype) {
    with_access(id, position, buffer);
    if (position.terms.empty() && position.steps.back() == 1)
      made_.accesses.back().stream_bytes = graph::info(dtype).bytes;
    return id;
  }

  // The position without its terms.
  int count(const Position& position) {
    return with_access(add(Role::Value, kernels_.index, DType::Int64, {}, varies_of(position)),
                       position);
  }

  int convert(int id, DType from, DType to) {
    return map(kernels_.convert(register_type(from), to), to, id);
  }

  int cast(int id, DType from, DType to) {
    return from == to || register_type(from) == to ? id : convert(id, from, to);
  }

  // Gives a value an element for each column, if `varies` has those.
  int spread(int id, DType dtype, uint64_t varies) {
    if ((varies & ~at(id).varies & columns_) == 0) return id;
    id = add(Role::Value, kernels_.spread(dtype), dtype, {id}, columns_);
    at(id).is_elementwise = true;
    return id;
  }

  uint64_t varies_in(Operands operands) {
    uint64_t varies = 0;
    for (const int operand : operands) varies |= operand == kNone ? 0 : at(operand).varies;
    return varies;
  }

  Repeated repeats_of(Operands operands) {
    const uint64_t varies = varies_in(operands);
    // Without columns, the rows run as one.
    const uint64_t along = varies & ((varies & columns_) != 0 ? columns_ : rows_);
    Repeated repeated = 0;
    for (size_t i = 0; i < operands.size() && operands[i] != kNone; ++i) {
      if ((along & ~at(operands[i]).varies) != 0) repeated |= 1U << i;
    }
    return repeated;
  }

  int apply(Op op, DType from, DType to, Operands operands) {
    if (op == Op::Where) operands[0] = spread(operands[0], DType::Bool, varies_in(operands));
    const Repeated repeated = repeats_of(operands);
    const int id = map(kernels_.compute(op, register_type(from), repeated), to, operands);
    return register_type(to) == to || stays_in_type(op, to) ? id : convert(id, to, to);
  }

  int arithmetic(Op op, int a, int b) { return apply(op, DType::Int64, DType::Int64, {a, b}); }

  // The sum of a position's terms, and of `start`.
  int offsets_of(const Position& position, int start = kNone) {
    int total = start;
    for (const auto& [statement, step, length] : position.terms) {
      int term = cast(values_[statement], body_.statements[statement].dtype, DType::Int64);
      if (step != 1) term = arithmetic(Op::Mul, term, count({step}));
      total = total == kNone ? term : arithmetic(Op::Add, total, term);
    }
    return total;
  }

  int index(const Position& position) { return offsets_of(position, count(position)); }

  Offsets kind_of(int offsets) {
    if (offsets == kNone) return Offsets::None;
    return (at(offsets).varies & columns_) != 0 ? Offsets::PerElement : Offsets::PerRow;
  }

  bool is_in_rows(const Position& position, int offsets) {
    return (position.steps.back() == 0 || position.steps.back() == 1) &&
           (offsets == kNone || (at(offsets).varies & (rows_ | columns_)) == 0);
  }

  // Rows of a narrow type are widened, unless `as_stored`.
  int load(const Statement& statement, bool as_stored = false) {
    const auto& [position, dtype] = std::tie(statement.position, statement.dtype);
    // The terms that are the same along a row are added once for it.
    Position by_element = position;
    Position by_row = position;
    const auto has_columns = [&](const auto& term) {
      return (at(values_[term.statement]).varies & columns_) != 0;
    };
    std::erase_if(by_element.terms, std::not_fn(has_columns));
    std::erase_if(by_row.terms, has_columns);
    const bool has_both = !by_element.terms.empty() && !by_row.terms.empty();
    const int offsets = offsets_of(has_both ? by_element : position);
    const int row_offsets = has_both ? offsets_of(by_row) : kNone;
    const bool is_plain =
        (as_stored || register_type(dtype) == dtype) && is_in_rows(position, offsets);
    const int id = add(is_plain ? Role::Reference : Role::Value,
                       is_plain ? kernels_.refer(dtype) : kernels_.load(dtype, kind_of(offsets)),
                       dtype, {offsets, kNone, row_offsets}, varies_of(position));
    at(id).is_elementwise = !is_plain;
    return with_stream(id, position, statement.buffer, dtype);
  }

  int draw(const Statement& statement) {
    const Position& position = statement.position;
    const Operands operands{values_[statement.operands[0]], values_[statement.operands[1]]};
    if (position.terms.empty() && position.steps.back() == 1) {
      return with_access(
          add(Role::Value, kernels_.draw_along, statement.dtype, operands, varies_of(position)),
          position);
    }
    return map(kernels_.draw_at, statement.dtype, {operands[0], operands[1], index(position)});
  }

  int literal(const Statement& statement) {
    const DType wide = statement.number.index() == 0 ? DType::Int64 : DType::Float64;
    const int id = add(Role::Value, kernels_.literal, wide, {});
    at(id).instruction.bits =
        std::visit([](auto number) { return std::bit_cast<int64_t>(number); }, statement.number);
    return cast(id, wide, statement.dtype);
  }

  // A load of bytes that casts them on the way.
  std::optional<int> as_load_of_floats(const Statement& statement) {
    if (statement.op != Op::Cast || statement.dtype != DType::Float32) return std::nullopt;
    const Statement& source = body_.statements[statement.operands[0]];
    if (source.kind != Statement::Kind::Load) return std::nullopt;
    Operation loading = at(values_[statement.operands[0]]);
    Instruction& instruction = loading.instruction;
    instruction.run = kernels_.load_as_floats(source.dtype, kind_of(instruction.operands[0]));
    if (instruction.run == nullptr) return std::nullopt;
    instruction.result = static_cast<int>(made_.list.size());
    made_.list.push_back(loading);
    return instruction.result;
  }

  std::optional<int> as_activation(const Statement& result) {
    const std::optional<Activated> found = patterns_.activation(result);
    if (!found) return std::nullopt;
    Operands operands(values_[found->argument]);
    for (size_t i = 0; i < found->parameters.size(); ++i) {
      operands[i + 2] = values_[found->parameters[i]];
      if ((at(operands[i + 2]).varies & (rows_ | columns_)) != 0) return std::nullopt;
    }
    if (const Statement* sum = patterns_.sum_inside(*found)) {
      const Operands terms(values_[sum->operands[0]], values_[sum->operands[1]]);
      if (repeats_of(terms) == 0) std::copy_n(terms.begin(), 2, operands.begin());
    }
    return map(kernels_.activate(found->activation), DType::Float32, operands);
  }

  std::optional<int> as_logistic(const Statement& quotient) {
    const std::optional<int> argument = patterns_.logistic(quotient);
    if (!argument) return std::nullopt;
    const Operands operands{values_[quotient.operands[0]], values_[*argument]};
    const Run run = kernels_.logistic(repeats_of(operands));
    if (run == nullptr) return std::nullopt;
    return map(run, DType::Float32, operands);
  }

  std::optional<int> as_pair(const Statement& outer) {
    for (size_t side = 0; side < 2 && outer.operands.size() == 2; ++side) {
      const Statement* inner = patterns_.part_of(outer, side);
      if (inner == nullptr || inner->operands.size() != 2) continue;
      const Operands operands{values_[inner->operands[0]], values_[inner->operands[1]],
                              values_[outer.operands[1 - side]]};
      const Run run = kernels_.compute_pair({inner->op, outer.op, side == 1}, repeats_of(operands));
      if (run != nullptr && at(values_[outer.operands[side]]).varies == varies_in(operands)) {
        return map(run, DType::Float32, operands);
      }
    }
    return std::nullopt;
  }

  int compute(const Statement& statement) {
    if (const auto id = as_activation(statement)) return *id;
    if (const auto id = as_logistic(statement)) return *id;
    if (const auto id = as_pair(statement)) return *id;
    if (const auto id = as_load_of_floats(statement)) return *id;
    Operands operands;
    std::ranges::transform(statement.operands, operands.begin(), [&](int i) { return values_[i]; });
    const DType from = body_.statements[statement.operands.back()].dtype;
    if (statement.op == Op::Cast) return cast(operands[0], from, statement.dtype);
    if (statement.op != Op::Guard) return apply(statement.op, from, statement.dtype, operands);
    with_access(add(Role::Check, kernels_.check, DType::Bool, {operands[0]}),
                {std::get<int64_t>(statement.number)}, status_);
    return apply(Op::Where, from, statement.dtype, operands);
  }

  struct Terms {
    int values;
    DType dtype;
    int factor = kNone;
  };

  // The load of a narrow weight that only exact casts lead from.
  const Statement* narrow_load_of(const Statement& value) const {
    if (value.kind == Statement::Kind::Load) return widens_to_float(value.dtype) ? &value : nullptr;
    if (value.kind != Statement::Kind::Compute || value.op != Op::Cast) return nullptr;
    const Statement& source = body_.statements[value.operands[0]];
    return plan::is_exact_widening(source.dtype, value.dtype) ? narrow_load_of(source) : nullptr;
  }

  // A sum multiplies the operands of a float32 product itself, and widens the one that varies more.
  Terms terms_of(const Statement& reduction) {
    const Statement& term = body_.statements[reduction.operands[0]];
    if (reduction.op != Op::ReduceSum || term.kind != Statement::Kind::Compute ||
        term.op != Op::Mul || term.dtype != DType::Float32) {
      return {values_[reduction.operands[0]], term.dtype};
    }
    const auto breadth = [&](int statement) {
      const uint64_t varies = at(values_[statement]).varies;
      return std::pair(varies & columns_, varies & rows_);
    };
    const bool is_first = breadth(term.operands[0]) > breadth(term.operands[1]);
    const int wide = term.operands[is_first ? 0 : 1];
    const int factor = values_[term.operands[is_first ? 1 : 0]];
    const Statement* narrow = narrow_load_of(body_.statements[wide]);
    if (narrow != nullptr && narrow->position.steps.back() == 1) {
      const int stored = load(*narrow, /*as_stored=*/true);
      if (at(stored).role == Role::Reference) return {stored, narrow->dtype, factor};
    }
    return {values_[wide], term.dtype, factor};
  }

  int reduce(const Statement& statement) {
    const Statement& term = body_.statements[statement.operands[0]];
    auto [terms, dtype, factor] = terms_of(statement);
    uint64_t reduced = 0;
    for (size_t axis = 0; axis < body_.domain.axes.size(); ++axis) {
      if (body_.domain.axes[axis].reduced) reduced |= uint64_t{1} << axis;
    }
    // A sum of products along its rows prefetches its terms itself, at an even pace.
    if (factor != kNone && (reduced & columns_) != 0 && at(terms).role == Role::Reference) {
      made_.accesses[at(terms).instruction.access].stream_bytes = 0;
    }
    terms = spread(terms, term.dtype, reduced);
    const Reducer reducer =
        kernels_.reduce({statement.op, dtype, (reduced & columns_) != 0, factor != kNone,
                         factor != kNone && (at(factor).varies & columns_) == 0});

    const DType wide = is_floating(term.dtype) ? DType::Float64 : DType::Int64;
    const int total = add(Role::Start, reducer.start, wide, {}, statement.varies);
    at(total).pass = statement.pass - 1;
    at(total).merge = reducer.merge;
    const int step =
        add(Role::Accumulate, reducer.accumulate, wide, {total, terms, factor}, reduced);
    int result = kNone;
    if (reducer.pick_index != nullptr) {
      at(total).item_bytes = Reducer::kMostBytes;
      with_access(step, body_.statements[statement.operands[1]].position);
      result = map(reducer.pick_index, DType::Int64, total);
    } else {
      result = convert(total, wide, statement.dtype);
    }
    at(result).pass = statement.pass;
    return result;
  }

  int value_of(const Statement& statement) {
    switch (statement.kind) {
      case Statement::Kind::Load: return load(statement);
      case Statement::Kind::Random: return draw(statement);
      case Statement::Kind::Index: return index(statement.position);
      case Statement::Kind::Parameter: return count({statement.size});
      case Statement::Kind::Literal: return literal(statement);
      case Statement::Kind::Compute: return compute(statement);
      default: return reduce(statement);
    }
  }

  void store(const plan::Store& store) {
    const DType dtype = body_.statements[store.statement].dtype;
    const int offsets = offsets_of(store.position);
    const uint64_t varies = varies_of(store.position) | (offsets == kNone ? 0 : at(offsets).varies);
    int value = spread(values_[store.statement], dtype, varies);
    // Another store may write over what this one reads.
    if (at(value).role == Role::Reference && body_.stores.size() > 1 && !body_.domain.reduces()) {
      value = convert(value, dtype, dtype);
    }
    const int id =
        add(Role::Store, kernels_.store(dtype, kind_of(offsets)), dtype, {offsets, value}, varies);
    with_stream(id, store.position, store.buffer, dtype);
    at(id).can_be_direct = at(value).is_elementwise && at(value).varies == varies &&
                           offsets == kNone && register_type(dtype) == dtype &&
                           store.position.steps.back() == 1;
  }

  const TileKernels& kernels_ = kernels().tiles;
  const plan::Body& body_;
  plan::BufferId status_;
  uint64_t columns_;  // the bit of the last axis
  uint64_t rows_;
  Patterns patterns_;
  std::vector<int> values_;  // by statement
  Operations made_;
};

}  // namespace

Operations choose_operations(const plan::Body& body, plan::BufferId status) {
  return Chooser(body, status).choose();
}

}  // namespace torch_ort::runtime::cpu
