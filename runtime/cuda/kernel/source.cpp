#include "runtime/cuda/kernel/source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "runtime/cuda/kernel/expressions.h"
#include "runtime/cuda/kernel/jamming.h"
#include "runtime/cuda/kernel/statements.h"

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
class Printer final : StatementPrinter {
 public:
  Printer(const Body& body, BufferId status) : StatementPrinter(body, status) {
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
    std::string source = fmt::format(
        "using index_t = {};\nconstexpr int kThreads = {}, kLanes = {}, kUnrolled = {};\n\n"
        "struct Args {{\n{}}};\n\nDEVICE void run(const Args& a, unsigned block) {{\n{}}}\n",
        schedule_.wide_indices ? "u64" : "unsigned", schedule_.threads, schedule_.lanes,
        schedule_.unrolled, fields_, row_.text);
    constexpr std::array kFamilies{"pointwise", "rows", "columns"};
    return {kernel_name(kFamilies.at(static_cast<size_t>(schedule_.family)), source),
            std::move(source), std::move(words_), schedule_.grid};
  }

 private:
  // The accumulators of one pass, by their op and the dtype that they reduce.
  using Accumulators = std::map<std::pair<Op, DType>, std::vector<int>>;

  std::string size_of(size_t axis) { return size(body_.domain.axes[axis].size); }

  // How many elements the row starts after an aligned vector does.
  void print_phase(const Position& position) {
    std::string start = size(position.offset);
    for (const size_t axis : schedule_.kept) {
      if (axis == schedule_.inner_axis()) continue;
      start += fmt::format(" + i{} * {}", axis, size(position.steps[axis]));
    }
    row_.line("const index_t phase = ({}) % kLanes;", start);
  }

  void print_pointwise() {
    leave_loops();
    if (schedule_.ragged != nullptr) return print_ragged_pointwise(*schedule_.ragged);
    if (schedule_.tiled_axis) {
      print_tile_coordinates(*schedule_.tiled_axis);
    } else {
      row_.line("const index_t element = (index_t(block) * blockDim.x + threadIdx.x) * kLanes;");
      row_.line("if (element >= {}) return;", size(body_.domain.total()));
      print_coordinates(row_, "element", schedule_.kept);
    }
    row_.text += pointwise_statements();
  }

  std::string pointwise_statements() {
    const std::string before = std::exchange(row_.text, {});
    // Every load comes before the first store, because an output may lie over an input.
    for (const Store& store : body_.stores) require(store.statement);
    for (const int guard : guards_) require(guard);
    for (const Store& store : body_.stores) print_store(store, lane_, "");
    return std::exchange(row_.text, before) + take_vector();
  }

  // A thread whose vector lies across an end of its row takes the elements inside one by one.
  void print_ragged_pointwise(const Position& leader) {
    const size_t inner = schedule_.kept.back();
    const graph::Dim& length = body_.domain.axes[inner].size;
    row_.line("const index_t slot = index_t(block) * blockDim.x + threadIdx.x, slots = {};",
              size(most_vectors(length, schedule_.lanes)));
    row_.line("const index_t row = slot / slots, start = slot % slots * kLanes, length = {};",
              size(length));
    row_.line("if (row >= {}) return;", size(body_.domain.total() / length));
    print_coordinates(row_, "row", {schedule_.kept.begin(), schedule_.kept.end() - 1});
    print_phase(leader);
    row_.line("const index_t begin = start < phase ? 0 : start - phase;");
    row_.line("const index_t end = ReduceMin::combine(start + kLanes - phase, length);");
    const std::string statements = pointwise_statements();
    row_.line("if (begin + kLanes == end) {{\n  const index_t i{} = begin;\n{}  return;\n  }}",
              inner, statements);
    row_.line("ROLLED for (index_t i{0} = begin; i{0} < end; ++i{0}) {{", inner);
    row_.line("constexpr int kLanes = 1;\n{}  }}", statements);
  }

  // Neighbouring threads fill a sector along the inner axis, and then go along the tiled one.
  void print_tile_coordinates(size_t tiled) {
    const size_t inner = schedule_.kept.back();
    std::vector<size_t> others = schedule_.kept;
    std::erase_if(others, [&](size_t axis) { return axis == inner || axis == tiled; });
    const auto& axes = body_.domain.axes;
    const int64_t run = schedule_.lanes == 1 ? kTileVectors : 2;
    row_.line("const index_t across = {}, down = {};",
              size(divide_up(axes[inner].size, kTileVectors * schedule_.lanes)),
              size(divide_up(axes[tiled].size, kTileHeight)));
    row_.line(
        "const index_t i{} = (block % across * {} + threadIdx.x / {} * {} + threadIdx.x % {}) * "
        "kLanes;",
        inner, kTileVectors, run * kTileHeight, run, run);
    row_.line("const index_t i{0} = block / across % down * {1} + threadIdx.x / {2} % {1};", tiled,
              kTileHeight, run);
    const std::string width = size_of(inner);
    row_.line("if (i{} >= {} || i{} >= {}) return;", inner, width, tiled, size_of(tiled));
    print_coordinates(row_, "block / across / down", others);
  }

  bool is_per_row(const Store& store) const {
    const Position& position = store.position;
    for (const Position::Term& term : position.terms) {
      if (is_in_loop(term.statement)) return false;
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
    print_turns(team);
    if (schedule_.is_resident) {
      print_column();
      preload_vectors();
      print_loop();
    }

    int passes = 0;
    for (const Store& store : body_.stores) {
      passes =
          std::max(passes, body_.statements[store.statement].pass + (is_per_row(store) ? 0 : 1));
    }
    for (const int guard : guards_) passes = std::max(passes, body_.statements[guard].pass + 1);
    for (int pass = 1; pass <= passes; ++pass) print_pass(pass, team, pass == passes);
    const std::string by_leader = fmt::format("if (active && threadIdx.{} == 0) ", team);
    leave_loops();
    for (const Store& store : body_.stores) {
      if (is_per_row(store)) print_store(store, by_rows ? row_ : lane_, by_leader);
    }
    if (!by_rows) row_.text += take_vector();
  }

  // Only a loop whose turns are counted beforehand is unrolled without branches.
  void print_turns(char team) {
    row_.line("const index_t first = threadIdx.{0}{1}, step = blockDim.{0}{1};", team,
              team == 'x' ? " * kLanes" : "");
    const std::string columns = size(body_.domain.columns());
    if (schedule_.ragged == nullptr) {
      return row_.line("const index_t turns = ({} + (step - 1) - first) / step;", columns);
    }
    print_phase(*schedule_.ragged);
    row_.line("const index_t head = ReduceMin::combine((kLanes - phase) % kLanes, {});", columns);
    row_.line("const index_t whole = ({0} - head) / kLanes * kLanes, edges = {0} - whole;",
              columns);
    row_.line("const index_t turns = (whole + (step - 1) - first) / step;");
  }

  void print_column() { print_coordinates(vector_, "column", schedule_.reduced); }

  void print_loop() {
    const std::string statements = take_vector();
    if (schedule_.is_resident) {
      row_.line("UNROLL for (int turn = 0; turn < kUnrolled; ++turn) if (turn < turns) {{");
    } else {
      row_.line("UNROLL_COLUMNS for (index_t turn = 0; turn < turns; ++turn) {{");
    }
    const bool is_ragged = schedule_.ragged != nullptr;
    row_.line("  const index_t column = {}first + turn * step;\n{}  }}", is_ragged ? "head + " : "",
              statements);
    if (!is_ragged) return;
    row_.line("ROLLED for (index_t edge = threadIdx.x; edge < edges; edge += blockDim.x) {{");
    row_.line("  constexpr int kLanes = 1;");
    row_.line("  const index_t column = edge < head ? edge : edge + whole;\n{}  }}", statements);
  }

  void print_pass(int pass, char team, bool is_last) {
    print_column();
    Accumulators accumulators;
    for (int id = 0; id < std::ssize(body_.statements); ++id) {
      const Statement& statement = body_.statements[id];
      if (statement.kind != Kind::Reduce || statement.pass != pass) continue;
      print_accumulation(id, team);
      accumulators[{statement.op, body_.statements[statement.operands[0]].dtype}].push_back(id);
    }
    for (const Store& store : body_.stores) {
      if (!is_per_row(store) && body_.statements[store.statement].pass == pass - 1) {
        print_store(store, lane_, "if (active) ");
      }
    }
    for (const int guard : guards_) {
      if (body_.statements[guard].pass == pass - 1) require(guard);
    }
    if (schedule_.is_resident && !is_last) hold_values(pass);
    print_loop();
    for (const auto& [kind, ids] : accumulators) {
      const size_t together = team == 'x' ? kMostCombined : 1;
      for (size_t first = 0; first < ids.size(); first += together) {
        print_combination(std::span(ids).subspan(first, std::min(together, ids.size() - first)),
                          team);
      }
    }
  }

  void print_accumulation(int id, char team) {
    const Statement& statement = body_.statements[id];
    const Statement& term = body_.statements[statement.operands[0]];
    const bool is_dot = statement.op == Op::ReduceSum && term.kind == Kind::Compute &&
                        term.op == Op::Mul && term.dtype == DType::Float32;
    const std::vector<int>& operands = is_dot ? term.operands : statement.operands;
    for (const int operand : operands) require(operand);
    const std::string partial =
        fmt::format("partial{}{}", id, is_per_lane(id) ? ".lanes[lane]" : "");
    std::string start = literal(neutral_element(statement.op, term.dtype), term.dtype);
    std::string addend = name(operands[0]);
    if (statement.operands.size() == 2) {
      start = fmt::format("candidate({}, ~index_t(0))", start);
      addend = fmt::format("candidate({}, index_t({}))", addend, name(operands[1]));
    }
    row_.line("auto partial{} = {};", id,
              is_per_lane(id) ? fmt::format("repeated<kLanes>({})", start) : start);
    Block& block = is_per_lane(id) || team == 'x' ? lane_ : vector_;
    if (is_dot) return block.line("{0} = fmaf({1}, {2}, {0});", partial, addend, name(operands[1]));
    block.line("{0} = {1}::combine({0}, {2});", partial, graph::name_of(statement.op), addend);
  }

  void print_combination(std::span<const int> ids, char team) {
    const int first = ids.front();
    const Statement& statement = body_.statements[first];
    const std::string_view op = graph::name_of(statement.op);
    row_.line("const auto w{} = combine_along_{}<Lanewise<{}>>(several(partial{}));", first, team,
              is_per_lane(first) ? fmt::format("Lanewise<{}>", op) : std::string(op),
              fmt::join(ids, ", partial"));
    for (size_t part = 0; part < ids.size(); ++part) {
      formulas_[ids[part]] =
          fmt::format("w{}.lanes[{}]{}{}", first, part, is_per_lane(first) ? ".lanes[lane]" : "",
                      statement.operands.size() == 2 ? ".index" : "");
    }
  }

  std::vector<int> guards_;  // they run even if nothing uses them, as in a gather from a constant
};

}  // namespace

KernelCode print_kernel(const Body& body, BufferId status) {
  const std::optional<Body> jammed = unroll_and_jam(body);
  return Printer(jammed ? *jammed : body, status).print();
}

}  // namespace torch_ort::runtime::cuda
