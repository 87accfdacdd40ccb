#include "runtime/cuda/kernel/source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>

#include "runtime/cuda/kernel/expressions.h"

namespace torch_ort::runtime::cuda {
namespace {

using namespace plan;
using graph::DType;
using graph::Op;
using Family = Schedule::Family;
using Kind = Statement::Kind;

// A reduction kernel has this form. A pointwise one is the same without the loop over columns.
//
//   coordinates of the row
//   for each pass:
//     row statements
//     for each of this thread's vectors of columns:
//       coordinates of the column; vector statements
//       for each lane: lane statements
//       vector stores
//     combine the threads' accumulators
//   stores of row values
//
// In a column reduction the lanes are rows, so each has its own accumulators and row values.
class Printer {
 public:
  Printer(const Body& body, BufferId status)
      : body_(body),
        schedule_(make_schedule(body)),
        status_(status),
        printed_(body.statements.size()) {
    for (const size_t axis : schedule_.reduced) reduced_mask_ |= uint64_t{1} << axis;
    if (const auto inner = schedule_.inner_axis()) inner_mask_ = uint64_t{1} << *inner;
    for (int id = 0; id < std::ssize(body.statements); ++id) {
      if (body.statements[id].op == Op::Guard) guards_.push_back(id);
    }
  }

  KernelCode print() && {
    if (schedule_.family == Family::Pointwise) {
      print_pointwise();
    } else {
      print_reduction();
    }
    code_.source = fmt::format(
        "using index_t = {};\nconstexpr int kThreads = {}, kLanes = {}, kUnrolled = {};\n\n"
        "struct Args {{\n{}}};\n\nDEVICE void run(const Args& a, unsigned block) {{\n{}}}\n",
        schedule_.wide_indices ? "u64" : "unsigned", schedule_.threads, schedule_.lanes,
        schedule_.unrolled, fields_, row_.text);
    constexpr std::array kFamilies{"pointwise", "rows", "columns"};
    code_.name = kernel_name(kFamilies.at(static_cast<size_t>(schedule_.family)), code_.source);
    code_.grid = schedule_.grid;
    return std::move(code_);
  }

 private:
  struct Block {
    template <class... Arguments>
    void line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
      text += indent + fmt::format(format, std::forward<Arguments>(arguments)...) + "\n";
    }

    std::string indent;
    std::string text;
  };

  std::string field(std::string_view type, const Word& word) {
    fields_ += fmt::format("  {} f{};\n", type, code_.words.size());
    code_.words.push_back(word);
    return fmt::format("a.f{}", code_.words.size() - 1);
  }

  std::string size(const graph::Dim& number) {
    return fmt::format("index_t({})", field("i64", {{}, number}));
  }

  void print_coordinates(Block& block, std::string flat, const std::vector<size_t>& axes) {
    for (size_t i = axes.size(); i-- > 1;) {
      const std::string extent = size(body_.domain.axes[axes[i]].size);
      block.line("const index_t i{} = {} % {};", axes[i], flat, extent);
      block.line("const index_t rest{} = {} / {};", axes[i], flat, extent);
      flat = fmt::format("rest{}", axes[i]);
    }
    if (!axes.empty()) block.line("const index_t i{} = {};", axes[0], flat);
  }

  // A position without its constant offset. A vector's is that of its first lane.
  std::string terms(const Position& position, bool of_vector) {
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

  std::string address(BufferId buffer, DType dtype, const Position& position) {
    const std::string pointer = field(fmt::format("{}*", memory_type(dtype)),
                                      {buffer, position.offset * graph::info(dtype).bytes});
    return fmt::format("{} + ({})", pointer, terms(position, schedule_.is_vector(position)));
  }

  static std::string name(int statement) { return fmt::format("v{}", statement); }

  std::string make_formula(const Statement& statement) {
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
    if (statement.op == Op::Guard) {
      operands.push_back(field("i32*", {status_, std::get<int64_t>(statement.number) * 4}));
    }
    return expression(statement.op, statement.dtype, operands);
  }

  // Prints a statement, and those that it needs, in the outermost block that it can stand in.
  void require(int id) {
    if (printed_[id]) return;
    printed_[id] = true;
    const Statement& statement = body_.statements[id];
    if (statement.kind != Kind::Reduce) {
      for (const int operand : statement.operands) require(operand);
    }
    // A later pass prints the same text again, with the same parameters.
    std::string& formula = formulas_[id];
    const bool is_first = formula.empty();
    if (is_first) formula = make_formula(statement);

    const bool is_in_loop = (statement.varies & reduced_mask_) != 0;
    Block& outer = is_in_loop ? vector_ : row_;
    std::string value = formula;
    if (statement.kind == Kind::Load || statement.kind == Kind::Random) {
      // Only a pointwise kernel may write over what it reads.
      const char* load = body_.domain.reduces() ? "load_constant" : "load";
      const char* fetch = statement.kind == Kind::Load ? load : "uniform";
      value = fmt::format("{}<1>({}).lanes[0]", fetch, formula);
      if (schedule_.is_vector(statement.position)) {
        if (is_first || is_in_loop)
          outer.line("const auto w{} = {}<kLanes>({});", id, fetch, formula);
        value = fmt::format("w{}.lanes[lane]", id);
      }
    }
    Block& block = (statement.varies & inner_mask_) != 0 ? lane_ : outer;
    block.line("const {} {} = {};", register_type(statement.dtype), name(id), value);
  }

  void print_store(const Store& store, Block& block, std::string_view condition) {
    require(store.statement);
    for (const Position::Term& term : store.position.terms) require(term.statement);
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

  // Moves what has been printed for one vector of elements into the kernel's text.
  void emit_vector() {
    row_.text += vector_.text + vector_.indent +
                 "UNROLL for (int lane = 0; lane < kLanes; ++lane) {\n" + lane_.text +
                 vector_.indent + "}\n" + vector_stores_.text;
    for (Block* block : {&vector_, &lane_, &vector_stores_}) block->text.clear();
    for (size_t id = 0; id < printed_.size(); ++id) {
      if ((body_.statements[id].varies & (reduced_mask_ | inner_mask_)) != 0) printed_[id] = false;
    }
  }

  void leave_loops() {
    vector_.indent = vector_stores_.indent = "  ";
    lane_.indent = "    ";
  }

  void print_pointwise() {
    leave_loops();
    row_.line("const index_t element = (index_t(block) * blockDim.x + threadIdx.x) * kLanes;");
    row_.line("if (element >= {}) return;", size(body_.domain.total()));
    print_coordinates(row_, "element", schedule_.kept);
    // Every load comes before the first store, because an output may lie over an input.
    for (const Store& store : body_.stores) require(store.statement);
    for (const int guard : guards_) require(guard);
    for (const Store& store : body_.stores) print_store(store, lane_, "");
    emit_vector();
  }

  bool is_per_row(const Store& store) const {
    const Position& position = store.position;
    for (const Position::Term& term : position.terms) {
      if ((body_.statements[term.statement].varies & reduced_mask_) != 0) return false;
    }
    return std::all_of(schedule_.reduced.begin(), schedule_.reduced.end(),
                       [&](size_t axis) { return position.steps[axis] == 0; });
  }

  void print_reduction() {
    const bool by_rows = schedule_.family == Family::Rows;
    const char team = by_rows ? 'x' : 'y';
    const char other = by_rows ? 'y' : 'x';
    const std::string rows = size(body_.domain.rows());
    row_.line("const index_t slot = (index_t(block) * blockDim.{0} + threadIdx.{0}){1};", other,
              by_rows ? "" : " * kLanes");
    // A thread past the last row cannot return early, since every thread of a block must reach each
    // barrier. It computes row 0 again, so that its loads and checks are valid, and stores nothing.
    row_.line("const bool active = slot < {};", rows);
    row_.line("const index_t row = active ? slot : 0;");
    print_coordinates(row_, "row", schedule_.kept);

    // Only a loop whose turns are counted beforehand is unrolled without branches.
    row_.line("const index_t first = threadIdx.{0}{1}, step = blockDim.{0}{1};", team,
              by_rows ? " * kLanes" : "");
    row_.line("const index_t turns = ({} + (step - 1) - first) / step;",
              size(body_.domain.columns()));

    int passes = 0;
    for (const Store& store : body_.stores) {
      passes =
          std::max(passes, body_.statements[store.statement].pass + (is_per_row(store) ? 0 : 1));
    }
    for (const int guard : guards_) passes = std::max(passes, body_.statements[guard].pass + 1);
    for (int pass = 1; pass <= passes; ++pass) print_pass(pass, team);
    const std::string by_leader = fmt::format("if (active && threadIdx.{} == 0) ", team);
    leave_loops();
    for (const Store& store : body_.stores) {
      if (is_per_row(store)) print_store(store, by_rows ? row_ : lane_, by_leader);
    }
    if (!by_rows) emit_vector();
  }

  void print_pass(int pass, char team) {
    vector_.line("const index_t column = first + turn * step;");
    print_coordinates(vector_, "column", schedule_.reduced);
    Block combination{"  "};
    for (int id = 0; id < std::ssize(body_.statements); ++id) {
      const Statement& statement = body_.statements[id];
      if (statement.kind == Kind::Reduce && statement.pass == pass) {
        print_accumulation(id, team, combination);
      }
    }
    for (const Store& store : body_.stores) {
      if (!is_per_row(store) && body_.statements[store.statement].pass == pass - 1) {
        print_store(store, lane_, "if (active) ");
      }
    }
    for (const int guard : guards_) {
      if (body_.statements[guard].pass == pass - 1) require(guard);
    }
    row_.line("UNROLL_COLUMNS for (index_t turn = 0; turn < turns; ++turn) {{");
    emit_vector();
    row_.text += "  }\n" + combination.text;
  }

  void print_accumulation(int id, char team, Block& combination) {
    const Statement& statement = body_.statements[id];
    for (const int operand : statement.operands) require(operand);
    const DType dtype = body_.statements[statement.operands[0]].dtype;
    std::string start = literal(neutral_element(statement.op, dtype), dtype);
    std::string term = name(statement.operands[0]);
    const bool has_index = statement.operands.size() == 2;
    if (has_index) {
      start = fmt::format("candidate({}, ~index_t(0))", start);
      term = fmt::format("candidate({}, index_t({}))", term, name(statement.operands[1]));
    }
    const std::string_view op = graph::name_of(statement.op);
    const bool is_per_lane = (statement.varies & inner_mask_) != 0;
    const char* lane = is_per_lane ? ".lanes[lane]" : "";
    row_.line("auto partial{} = {};", id,
              is_per_lane ? fmt::format("repeated<kLanes>({})", start) : start);
    (is_per_lane || team == 'x' ? lane_ : vector_)
        .line("partial{0}{1} = {2}::combine(partial{0}{1}, {3});", id, lane, op, term);
    combination.line("const auto w{0} = combine_along_{1}<{2}>(partial{0});", id, team,
                     is_per_lane ? fmt::format("Lanewise<{}>", op) : std::string(op));
    formulas_[id] = fmt::format("w{}{}{}", id, lane, has_index ? ".index" : "");
  }

  const Body& body_;
  Schedule schedule_;
  BufferId status_;
  uint64_t reduced_mask_ = 0;
  uint64_t inner_mask_ = 0;
  std::vector<int> guards_;  // they run even if nothing uses them, as in a gather from a constant
  std::vector<bool> printed_;
  std::map<int, std::string> formulas_;
  size_t stores_ = 0;
  std::string fields_;
  Block row_{"  "};
  Block vector_{"    "};
  Block lane_{"      "};
  Block vector_stores_{"    "};
  KernelCode code_;
};

}  // namespace

std::string kernel_name(std::string_view family, const std::string& source) {
  return fmt::format("ort_{}_{:06x}", family, std::hash<std::string>()(source) & 0xffffff);
}

KernelCode print_kernel(const Body& body, BufferId status) { return Printer(body, status).print(); }

}  // namespace torch_ort::runtime::cuda
