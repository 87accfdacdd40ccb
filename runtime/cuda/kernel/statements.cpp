#include "runtime/cuda/kernel/statements.h"

#include <fmt/ranges.h>

#include <utility>

#include "runtime/cuda/kernel/expressions.h"

namespace torch_ort::runtime::cuda {

using namespace plan;
using graph::DType;
using graph::Op;
using Kind = Statement::Kind;

StatementPrinter::StatementPrinter(const Body& body, BufferId status)
    : body_(body),
      schedule_(make_schedule(body)),
      status_(status),
      printed_(body.statements.size()) {
  for (const size_t axis : schedule_.reduced) reduced_mask_ |= uint64_t{1} << axis;
  if (const auto inner = schedule_.inner_axis()) inner_mask_ = uint64_t{1} << *inner;
}

std::string StatementPrinter::field(std::string_view type, const Word& word) {
  fields_ += fmt::format("  {} f{};\n", type, words_.size());
  words_.push_back(word);
  return fmt::format("a.f{}", words_.size() - 1);
}

std::string StatementPrinter::size(const graph::Dim& number) {
  return fmt::format("index_t({})", field("i64", {{}, number}));
}

void StatementPrinter::print_coordinates(Block& block, std::string flat,
                                         const std::vector<size_t>& axes) {
  for (size_t i = axes.size(); i-- > 1;) {
    const std::string extent = size(body_.domain.axes[axes[i]].size);
    block.line("const index_t i{} = {} % {};", axes[i], flat, extent);
    block.line("const index_t rest{} = {} / {};", axes[i], flat, extent);
    flat = fmt::format("rest{}", axes[i]);
  }
  if (!axes.empty()) block.line("const index_t i{} = {};", axes[0], flat);
}

// A position without its constant offset. A vector's is that of its first lane.
std::string StatementPrinter::terms(const Position& position, bool of_vector) {
  std::vector<std::string> terms;
  for (size_t axis = 0; axis < position.steps.size(); ++axis) {
    const graph::Dim& step = position.steps[axis];
    if (step == 0) continue;
    const bool is_inner = axis == schedule_.inner_axis();
    const std::string coordinate =
        is_inner && !of_vector ? fmt::format("(i{} + lane)", axis) : fmt::format("i{}", axis);
    terms.push_back(is_inner && step == 1 ? coordinate : coordinate + " * " + size(step));
  }
  for (const Position::Term& term : position.terms) {
    terms.push_back(fmt::format("index_t({}) * {}", name(term.statement), size(term.step)));
  }
  return terms.empty() ? "0" : fmt::format("{}", fmt::join(terms, " + "));
}

std::string StatementPrinter::address(BufferId buffer, DType dtype, const Position& position) {
  const std::string pointer = field(fmt::format("{}*", memory_type(dtype)),
                                    {buffer, position.offset * graph::info(dtype).bytes});
  return fmt::format("{} + ({})", pointer, terms(position, schedule_.is_vector(position)));
}

std::string StatementPrinter::make_formula(const Statement& statement) {
  switch (statement.kind) {
    case Kind::Load: return address(statement.buffer, statement.dtype, statement.position);
    case Kind::Random: {
      const std::string offset = size(statement.position.offset);
      return fmt::format("{}, {}, {} + {}", name(statement.operands[0]),
                         name(statement.operands[1]), offset,
                         terms(statement.position, schedule_.is_vector(statement.position)));
    }
    case Kind::Index: {
      const std::string offset = size(statement.position.offset);
      return offset + " + " + terms(statement.position, false);
    }
    case Kind::Parameter: return field("i64", {{}, statement.size});
    case Kind::Literal: return literal(statement.number, statement.dtype);
    default: break;
  }
  std::vector<std::string> operands;
  for (const int operand : statement.operands) operands.push_back(name(operand));
  if (statement.op == Op::Cast) {
    const DType from = body_.statements[statement.operands[0]].dtype;
    return cast_expression(from, statement.dtype, operands[0]);
  }
  if (statement.op == Op::Guard) {
    operands.push_back(field("i32*", {status_, std::get<int64_t>(statement.number) * 4}));
  }
  return expression(statement.op, statement.dtype, operands);
}

void StatementPrinter::require(int id) {
  if (printed_[id]) return;
  printed_[id] = true;
  const Statement& statement = body_.statements[id];
  Block& outer = is_in_loop(id) ? vector_ : row_;
  const auto define = [&](const std::string& value) {
    Block& block = is_per_lane(id) ? lane_ : outer;
    block.line("const {} {} = {};", register_type(statement.dtype), name(id), value);
  };
  if (in_registers_.contains(id)) return define(in_registers_.at(id));
  if (statement.kind != Kind::Reduce) {
    for (const int operand : statement.operands) require(operand);
  }
  // A later pass prints the same text again, with the same parameters.
  std::string& formula = formulas_[id];
  const bool is_first = formula.empty();
  if (is_first) formula = make_formula(statement);
  if (statement.kind != Kind::Load && statement.kind != Kind::Random) return define(formula);

  // Only a pointwise kernel may write over what it reads.
  const char* load = body_.domain.reduces() ? "load_constant" : "load";
  const char* fetch = statement.kind == Kind::Load ? load : "uniform";
  if (!schedule_.is_vector(statement.position)) {
    return define(fmt::format("{}<1>({}).lanes[0]", fetch, formula));
  }
  if (is_first || is_in_loop(id))
    outer.line("const auto w{} = {}<kLanes>({});", id, fetch, formula);
  define(fmt::format("w{}.lanes[lane]", id));
}

void StatementPrinter::print_store(const Store& store, Block& block, std::string condition) {
  require(store.statement);
  for (const Position::Term& term : store.position.terms) require(term.statement);
  if (store.condition) {
    require(*store.condition);
    condition += fmt::format("if ({}) ", name(*store.condition));
  }
  const DType dtype = body_.statements[store.statement].dtype;
  const std::string target = address(store.buffer, dtype, store.position);
  const std::string value = fmt::format("{}({})", memory_type(dtype), name(store.statement));
  if (schedule_.is_vector(store.position)) {
    const size_t id = stores_;
    vector_.line("Vector<{}, kLanes> out{};", memory_type(dtype), id);
    lane_.line("out{}.lanes[lane] = {};", id, value);
    vector_stores_.line("{}store({}, out{});", condition, target, id);
  } else {
    block.line("{}*({}) = {};", condition, target, value);
  }
  ++stores_;
}

std::string StatementPrinter::take_vector() {
  std::string text = vector_.text + vector_.indent +
                     "UNROLL for (int lane = 0; lane < kLanes; ++lane) {\n" + lane_.text +
                     vector_.indent + "}\n" + vector_stores_.text;
  for (Block* block : {&vector_, &lane_, &vector_stores_}) block->text.clear();
  for (int id = 0; id < std::ssize(printed_); ++id) {
    if (is_in_loop(id) || is_per_lane(id)) printed_[id] = false;
  }
  return text;
}

void StatementPrinter::leave_loops() {
  vector_.indent = vector_stores_.indent = "  ";
  lane_.indent = "    ";
}

void StatementPrinter::preload_vectors() {
  for (int id = 0; id < std::ssize(printed_); ++id) {
    const Statement& load = body_.statements[id];
    if (load.kind != Kind::Load || !load.operands.empty() || !schedule_.is_vector(load.position)) {
      continue;
    }
    row_.line("Vector<{}, kLanes> w{}[kUnrolled];", memory_type(load.dtype), id);
    vector_.line("w{}[turn] = load_constant<kLanes>({});", id, make_formula(load));
    in_registers_[id] = fmt::format("w{}[turn].lanes[lane]", id);
  }
}

void StatementPrinter::hold_values(int pass) {
  std::set<int> needed;
  for (size_t id = 0; id < printed_.size(); ++id) {
    const Statement& user = body_.statements[id];
    const bool is_to_come = user.kind == Kind::Reduce ? user.pass > pass : !printed_[id];
    if (is_to_come) needed.insert(user.operands.begin(), user.operands.end());
  }
  for (const int id : needed) {
    if (!printed_[id] || !is_per_lane(id) || in_registers_.contains(id)) continue;
    row_.line("{} held{}[kUnrolled][kLanes];", register_type(body_.statements[id].dtype), id);
    in_registers_[id] = fmt::format("held{}[turn][lane]", id);
    lane_.line("{} = {};", in_registers_[id], name(id));
  }
}

}  // namespace torch_ort::runtime::cuda
