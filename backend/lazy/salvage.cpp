#include "backend/lazy/salvage.h"

#include <algorithm>
#include <numeric>

namespace torch_ort::backend {

Origin lost_to(const std::string& reason) {
  return {std::make_shared<Verdict>(
      graph::Check{graph::Check::Kind::Runtime,
                   "this tensor has no value, because its graph failed: " + reason})};
}

Salvage::Salvage(TraceRunner& runner, OpenChecks& checks, const Trace& trace, Retired& retired,
                 const Damage& damage)
    : runner_(runner),
      checks_(checks),
      trace_(trace),
      retired_(retired),
      slots_(trace.slots().size()) {
  std::vector<size_t> ops(trace.op_count());
  std::iota(ops.begin(), ops.end(), 0);
  for (const size_t op : ops) {
    for (const int32_t slot : trace.slots_of(op)) slots_[slot].end_of_use = op + 1;
  }
  note(damage, ops);
}

void Salvage::note(const Damage& damage, std::span<const size_t> ops) {
  if (damage.verdict) checks_.add(damage.verdict, {});
  for (const size_t slot : damage.ruined) slots_[slot].is_stale = slots_[slot].is_ruined = true;
  std::vector<bool> is_finished(slots_.size());
  for (const size_t slot : damage.finished) is_finished[slot] = true;
  for (const size_t op : ops) {
    for (const int32_t slot : trace_.results_of(op)) {
      if (is_finished[slot]) slots_[slot].done_until = op + 1;
    }
  }
}

void Salvage::leave_out(size_t op, std::vector<Slot>& slots) const {
  for (const int32_t slot : trace_.results_of(op)) {
    if (slots[slot].done_until <= op) slots[slot].is_stale = true;
  }
}

// The ops in the range that have what they need. `slots` becomes what it is after the range.
std::vector<size_t> Salvage::choose(size_t begin, size_t end, std::vector<Slot>& slots) const {
  std::vector<size_t> ops;
  for (size_t op = begin; op < end; ++op) {
    const auto is_ready = [&](int32_t slot) {
      return !slots[slot].is_stale && slots[slot].done_until <= op;
    };
    if (std::ranges::all_of(trace_.slots_of(op), is_ready)) {
      ops.push_back(op);
    } else {
      leave_out(op, slots);
    }
  }
  return ops;
}

void Salvage::run_what_fits() { run_halves(0, trace_.op_count()); }

void Salvage::run_halves(size_t begin, size_t end) {
  if (end - begin == 1) {
    leave_out(begin, slots_);
    next_op_ = end;
    return;
  }
  run(begin, std::midpoint(begin, end));
  run(std::midpoint(begin, end), end);
}

void Salvage::run(size_t begin, size_t end) {
  std::vector<Slot> after = slots_;
  const std::vector<size_t> ops = choose(begin, end, after);
  std::vector<bool> wanted;
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    wanted.push_back(trace_.slots()[slot].storage->referenced || slots_[slot].end_of_use > end);
  }
  const auto has_wanted_result = [&](size_t op) {
    return std::ranges::any_of(trace_.results_of(op), [&](int32_t slot) { return wanted[slot]; });
  };
  if (std::ranges::any_of(ops, has_wanted_result)) {
    const Trace part = trace_.part(ops, wanted);
    Damage damage;
    try {
      explanation::Preparation work;
      const auto verdict = runner_.run(*runner_.plan(part, work), part, false, retired_, damage);
      if (verdict) checks_.add(verdict, {});
    } catch (const c10::OutOfMemoryError&) {
      note(damage, ops);
      return run_halves(begin, end);
    }
  }
  slots_ = std::move(after);
  next_op_ = end;
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    LazyStorage& storage = *trace_.slots()[slot].storage;
    if (!wanted[slot] && is_spent(storage)) free_spent(storage, retired_);
  }
}

void Salvage::finish(const Origin& failure) {
  for (; next_op_ < trace_.op_count(); ++next_op_) leave_out(next_op_, slots_);
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    LazyStorage& storage = *trace_.slots()[slot].storage;
    if (slots_[slot].is_ruined || (slots_[slot].is_stale && storage.is_blank())) {
      storage.origin = failure;
      storage.note_change();
    }
  }
}

}  // namespace torch_ort::backend
