#include "runtime/cpu/tiles/program.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/cpu/tiles/loops.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::cpu {
namespace {

using Role = Operation::Role;

constexpr int kNone = Instruction::kNone;

class Scheduler {
 public:
  Scheduler(std::vector<Operation> operations, TileProgram& program)
      : operations_(std::move(operations)), program_(program), last_pass_(operations_.size(), -1) {
    for (const size_t axis : program.reduced) reduced_ |= uint64_t{1} << axis;
    tile_ = reduced_;
    for (const size_t axis : {program.sizes.size() - 2, program.sizes.size() - 1}) {
      if (!always_equal(program.sizes[axis], 1)) tile_ |= uint64_t{1} << axis;
    }
  }

  void schedule() && {
    int last = 0;
    for (const Operation& operation : operations_) {
      last = std::max(last, operation.pass + (is_inside(operation) ? 1 : 0));
    }
    for (int pass = 0; pass <= last; ++pass) order_pass(pass, pass == last);
    // `before` comes first.
    std::ranges::stable_sort(order_, {}, [&](const Turn& turn) {
      return std::pair(turn.pass, is_inside(operations_[turn.operation]));
    });
    store_directly();
    assign_registers();
    program_.passes.resize(last + 1);
    for (const Turn& turn : order_) emit(turn);
  }

 private:
  struct Turn {
    int operation;
    int pass;
    bool is_repeat;
  };

  bool is_inside(const Operation& operation) const { return (operation.varies & reduced_) != 0; }
  // Whether it differs from tile to tile, so that nothing is gained by keeping it.
  bool is_fleeting(const Operation& operation) const {
    return (operation.varies & tile_) == tile_ && operation.role != Role::Start;
  }

  void require(int id, int pass) {
    if (id == kNone) return;
    const int earlier = last_pass_[id];
    if (earlier == pass || (earlier >= 0 && !is_inside(operations_[id]))) return;
    last_pass_[id] = pass;
    for (const int operand : operations_[id].instruction.operands) require(operand, pass);
    order_.push_back({id, pass, earlier >= 0});
  }

  // Every load comes before the first store, because an output may lie over an input.
  void order_pass(int pass, bool is_last) {
    std::vector<int> stores;
    for (const Operation& operation : operations_) {
      const int id = operation.instruction.result;
      if (operation.role == Role::Store) {
        if (is_inside(operation) ? operation.pass == pass : is_last) stores.push_back(id);
      } else if (operation.role == Role::Accumulate || operation.role == Role::Check) {
        if (operation.pass == pass) require(id, pass);
      }
    }
    for (const int id : stores) {
      for (const int operand : operations_[id].instruction.operands) require(operand, pass);
    }
    for (const int id : stores) require(id, pass);
  }

  // Lets values be computed in the memory that they are stored to. In a pointwise body only the
  // last can be, since that memory may be an input's.
  void store_directly() {
    const auto last = std::find_if(order_.rbegin(), order_.rend(), [&](const Turn& turn) {
                        return operations_[turn.operation].role != Role::Store;
                      })->operation;
    std::erase_if(order_, [&](const Turn& turn) {
      const Operation& store = operations_[turn.operation];
      if (!store.can_be_direct) return false;
      Operation& value = operations_[store.instruction.operands[1]];
      const bool is_safe = reduced_ != 0 || value.instruction.result == last;
      if (!is_safe || !is_fleeting(value) || value.role != Role::Value) return false;
      value.role = Role::Reference;
      value.instruction.destination = store.instruction.access;
      return true;
    });
  }

  void assign_registers() {
    std::vector<size_t> last_use(operations_.size());
    for (size_t i = 0; i < order_.size(); ++i) {
      last_use[order_[i].operation] = i;
      for (const int operand : operations_[order_[i].operation].instruction.operands) {
        if (operand != kNone) last_use[operand] = i;
      }
    }
    std::vector<std::vector<int>> ends(order_.size());
    std::map<int64_t, std::vector<int>> spare;  // by the size of an item
    for (size_t i = 0; i < order_.size(); ++i) {
      Operation& operation = operations_[order_[i].operation];
      int& slot = operation.instruction.slot;
      if ((operation.role == Role::Value || operation.role == Role::Start) && slot == kNone) {
        std::vector<int>& fitting = spare[operation.item_bytes];
        if (is_fleeting(operation) && !fitting.empty()) {
          slot = fitting.back();
          fitting.pop_back();
        } else {
          slot = static_cast<int>(program_.registers.size());
          program_.registers.push_back({operation.instruction.form, operation.item_bytes});
        }
        if (is_fleeting(operation)) ends[last_use[order_[i].operation]].push_back(slot);
      }
      for (const int ended : ends[i]) spare[program_.registers[ended].item_bytes].push_back(ended);
    }
  }

  uint64_t trigger_of(const Turn& turn) const {
    const Operation& operation = operations_[turn.operation];
    if (turn.is_repeat) return operation.varies & reduced_;
    const bool is_kept = operation.role == Role::Value || operation.role == Role::Reference ||
                         operation.role == Role::Check;
    return is_kept && !is_fleeting(operation) ? operation.varies | TileProgram::kAtStart
                                              : TileProgram::kAlways;
  }

  void emit(const Turn& turn) {
    const Operation& operation = operations_[turn.operation];
    TileProgram::Pass& pass = program_.passes[turn.pass];
    (is_inside(operation) ? pass.inside : pass.before).emplace_back(operation.instruction).trigger =
        trigger_of(turn);
    if (operation.role == Role::Start) {
      pass.accumulators.push_back({operation.instruction.slot, operation.merge});
    }
    if (is_fleeting(operation)) ++program_.steps_per_element;
  }

  std::vector<Operation> operations_;
  TileProgram& program_;
  uint64_t reduced_ = 0;
  uint64_t tile_ = 0;           // the axes of a tile, and the reduced ones
  std::vector<int> last_pass_;  // that has each operation
  std::vector<Turn> order_;
};

// Whether any instruction passes a row to another.
bool has_intermediates(const TileProgram& program) {
  return std::ranges::any_of(program.registers,
                             [](const auto& each) { return each.form.has_columns; });
}

std::vector<int> find_streams(const TileProgram& program) {
  std::set<int> streams;
  for (const TileProgram::Pass& pass : program.passes) {
    for (const auto* instructions : {&pass.before, &pass.inside}) {
      for (const Instruction& each : *instructions) {
        streams.insert({each.access, each.destination});
      }
    }
  }
  std::erase_if(
      streams, [&](int each) { return each == kNone || program.accesses[each].stream_bytes == 0; });
  return {streams.begin(), streams.end()};
}

// A few registers should fit the first-level cache together.
void limit_tiles(TileProgram& program, const Nest& nest) {
  const auto is_whole = [](const TileProgram::Register& each) {
    return each.form.has_rows && each.form.has_columns;
  };
  const auto& axes = nest.body.domain.axes;
  std::pair<int64_t, int64_t> limits{1024, 1024};
  if (nest.transposes) {
    limits = {guess(axes.end()[-2].size) < 16 ? 512 : 64, 2048};
  } else if (!nest.reduced.empty() && std::ranges::none_of(program.registers, is_whole)) {
    limits = {axes.back().reduced ? 16384 : 1024, 16384};
  } else if (!nest.reduced.empty()) {
    limits = {axes.back().reduced ? 4096 : 1024, 2048};
  } else if (!has_intermediates(program)) {
    limits = {16384, 16384};
  }
  std::tie(program.most_columns, program.most_elements) = limits;
}

}  // namespace

TileProgram::TileProgram(const plan::Body& body, plan::BufferId status) {
  const Nest nest = arrange_loops(body);
  for (const plan::Domain::Axis& axis : nest.body.domain.axes) sizes.push_back(axis.size);
  kept = nest.kept;
  reduced = nest.reduced;
  Operations operations = choose_operations(nest.body, status);
  accesses = std::move(operations.accesses);
  value_count = operations.list.size();
  Scheduler(std::move(operations.list), *this).schedule();
  limit_tiles(*this, nest);
  if (!nest.transposes && has_intermediates(*this)) streams = find_streams(*this);
}

size_t TileProgram::bytes_held() const {
  size_t bytes = accesses.size() * (sizeof(Access) + sizes.size() * sizeof(graph::Dim));
  for (const Pass& pass : passes) {
    bytes += (pass.before.capacity() + pass.inside.capacity()) * sizeof(Instruction);
  }
  return sizeof(TileProgram) + bytes;
}

}  // namespace torch_ort::runtime::cpu
