#include "backend/lazy/stages.h"

#include <algorithm>
#include <numeric>

#include "runtime/aten/memory.h"

namespace torch_ort::backend {
namespace {

// One past the last op that updates a tensor from a source of failure which that tensor does not
// depend on already, or 0. The sources are the checks, and the inputs that are suspect.
size_t end_of_risky_updates(const Trace& trace, bool counts_checks,
                            c10::function_ref<bool(const Origin&)> is_suspect) {
  std::vector<size_t> latest_source;  // that each slot depends on, from 1 up
  size_t sources = 0;
  for (const Trace::Slot& slot : trace.slots()) {
    latest_source.push_back(is_suspect(slot.storage->origin) ? ++sources : 0);
  }
  size_t end = 0;
  for (size_t op = 0; op < trace.op_count(); ++op) {
    const size_t own = counts_checks && trace.has_checks(op) ? ++sources : 0;
    size_t latest = own;
    for (const int32_t slot : trace.slots_of(op)) latest = std::max(latest, latest_source[slot]);
    for (const int32_t result : trace.results_of(op)) {
      const auto is_new = [&](int32_t slot) {
        return latest_source[slot] != 0 && latest_source[slot] != latest_source[result];
      };
      if (trace.is_update(op) && trace.slots()[result].storage->referenced &&
          (own != 0 || std::ranges::any_of(trace.slots_of(op), is_new))) {
        end = op + 1;
      }
    }
    for (const int32_t result : trace.results_of(op)) latest_source[result] = latest;
  }
  return end;
}

bool contains(std::span<const int32_t> slots, int32_t slot) {
  return std::ranges::find(slots, slot) != slots.end();
}

}  // namespace

Clearance clear_updates(TraceRunner& runner, const Trace& trace, bool doubts_inputs) {
  if (!trace.has_updates()) return {true};
  const auto is_in_doubt = [](const Origin& origin) { return !origin.is_sound(); };
  const auto has_failed = [](const Origin& origin) { return origin.fault() != nullptr; };
  // Only the second of these waits for the device.
  if (doubts_inputs && end_of_risky_updates(trace, false, is_in_doubt) != 0 &&
      end_of_risky_updates(trace, false, has_failed) != 0) {
    return {false};
  }
  if (trace.ops_to_last_check() == 0) return {true};
  const size_t end = end_of_risky_updates(trace, true, [](const Origin&) { return false; });
  if (end == 0) return {true};
  return {runner.check_early(trace, end).are_clear(), end >= trace.ops_to_last_check()};
}

Origin lost_to(const std::string& reason) {
  return failed_by(std::make_shared<const graph::Check>(
      graph::Check{graph::Check::Kind::Runtime,
                   "this tensor has no value, because its graph failed: " + reason}));
}

Stages::Stages(TraceRunner& runner, const Trace& trace, Retired& retired, RunPart run_part)
    : runner_(runner),
      trace_(trace),
      retired_(retired),
      run_part_(std::move(run_part)),
      slots_(trace.slots().size()) {
  for (size_t op = 0; op < trace.op_count(); ++op) {
    for (const int32_t slot : trace.slots_of(op)) slots_[slot].end_of_use = op + 1;
  }
}

void Stages::note_lack_of_memory(const Damage& damage, const std::string& message) {
  lack_of_memory_ = message;
  std::vector<size_t> ops(trace_.op_count());
  std::iota(ops.begin(), ops.end(), 0);
  note(damage, ops);
}

void Stages::note(const Damage& damage, std::span<const size_t> ops) {
  for (const size_t slot : damage.ruined) slots_[slot].is_stale = slots_[slot].is_ruined = true;
  std::vector<bool> is_finished(slots_.size());
  for (const size_t slot : damage.finished) is_finished[slot] = true;
  for (const size_t op : ops) {
    for (const int32_t slot : trace_.results_of(op)) {
      if (is_finished[slot]) slots_[slot].done_until = op + 1;
    }
  }
}

void Stages::leave_out(size_t op, std::vector<Slot>& slots) const {
  for (const int32_t slot : trace_.results_of(op)) {
    if (slots[slot].done_until > op) continue;
    slots[slot].is_stale = true;
    slots[slot].stale_from = std::min(slots[slot].stale_from, op);
  }
}

// The ops in the range that have what they need. `slots` becomes what it is after the range.
std::vector<size_t> Stages::choose(size_t begin, size_t end, std::vector<Slot>& slots) const {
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

// The failed update, if any, that one of the op's operands lacks.
Fault Stages::fault_read_by(size_t op) const {
  for (const int32_t slot : trace_.slots_of(op)) {
    if (slots_[slot].missed_by == trace_.owner_of(op).get() &&
        !contains(trace_.results_of(op), slot)) {
      return slots_[slot].missed_update;
    }
  }
  return nullptr;
}

void Stages::fail(size_t op, const Fault& fault) {
  trace_.owner_of(op)->post(fault, /*is_urgent=*/true);
  for (const int32_t slot : trace_.results_of(op)) {
    if (trace_.is_update(op)) {
      slots_[slot].missed_update = fault;
      slots_[slot].missed_by = trace_.owner_of(op).get();
    } else {
      trace_.slots()[slot].storage->origin = failed_by(fault);
    }
  }
}

// Runs an update that may fail, and undoes it if it does.
void Stages::try_update(size_t op, const Trace& part) {
  struct Saved {
    LazyStorage* storage;
    at::Tensor contents;
    Origin origin;
  };
  const auto contents_of = [&](LazyStorage& storage) {
    return runtime::bytes_of(runner_.buffer_of(storage), static_cast<int64_t>(storage.bytes));
  };
  for (const int32_t slot : trace_.slots_of(op)) {
    const Fault fault = trace_.slots()[slot].storage->origin.fault();
    if (fault && !contains(trace_.results_of(op), slot)) return fail(op, fault);
  }
  const runtime::PlainDispatch plain;
  std::vector<Saved> saved;
  for (const int32_t slot : trace_.results_of(op)) {
    LazyStorage& storage = *trace_.slots()[slot].storage;
    const at::Tensor contents = contents_of(storage);
    const at::Tensor copy = runtime::bytes_of(runner_.allocate(storage.bytes), contents.numel());
    saved.push_back({&storage, copy.copy_(contents), storage.origin});
  }
  Damage damage;
  run_part_(part, damage);
  Fault fault;
  for (const Saved& each : saved) fault = fault ? fault : each.storage->origin.fault();
  if (!fault) return;
  for (Saved& each : saved) {
    contents_of(*each.storage).copy_(each.contents);
    each.storage->origin = std::move(each.origin);
  }
  fail(op, fault);
}

// Where to divide a range so that the checks and updates in each half are about as many.
size_t Stages::middle_of_updates(size_t begin, size_t end) const {
  std::vector<size_t> places;
  for (size_t op = begin + 1; op < end; ++op) {
    if (trace_.has_checks(op) || trace_.is_update(op) || fault_read_by(op)) places.push_back(op);
  }
  return places.empty() ? begin + 1 : places[places.size() / 2];
}

void Stages::run_what_can_run() {
  if (lack_of_memory_) return run_halves(0, trace_.op_count());
  run(0, trace_.op_count());
}

void Stages::run_halves(size_t begin, size_t end) {
  if (end - begin == 1) {
    leave_out(begin, slots_);
    next_op_ = end;
    return;
  }
  run(begin, std::midpoint(begin, end));
  run(std::midpoint(begin, end), end);
}

void Stages::run(size_t begin, size_t end) {
  std::vector<Slot> after = slots_;
  const std::vector<size_t> ops = choose(begin, end, after);
  std::vector<bool> wanted;
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    wanted.push_back(trace_.slots()[slot].storage->referenced || slots_[slot].end_of_use > end);
  }
  const auto is_needed = [&](size_t op) {
    return trace_.has_checks(op) ||
           std::ranges::any_of(trace_.results_of(op), [&](int32_t slot) { return wanted[slot]; });
  };
  if (std::ranges::any_of(ops, is_needed)) {
    const Trace part = trace_.part(ops, wanted);
    const auto reads_fault = [&](size_t op) { return fault_read_by(op) != nullptr; };
    Damage damage;
    try {
      if (std::ranges::any_of(ops, reads_fault) || !clear_updates(runner_, part, true).is_clear) {
        if (end - begin > 1) {
          const size_t middle = middle_of_updates(begin, end);
          run(begin, middle);
          return run(middle, end);
        }
        const Fault fault = fault_read_by(begin);
        fault ? fail(begin, fault) : try_update(begin, part);
        next_op_ = end;
        return;
      }
      run_part_(part, damage);
    } catch (const c10::OutOfMemoryError& error) {
      if (!lack_of_memory_) lack_of_memory_ = error.what_without_backtrace();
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

void Stages::finish() {
  if (!lack_of_memory_) return;
  for (; next_op_ < trace_.op_count(); ++next_op_) leave_out(next_op_, slots_);
  const Origin failure = lost_to(*lack_of_memory_);
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    LazyStorage& storage = *trace_.slots()[slot].storage;
    if (slots_[slot].is_ruined || (slots_[slot].is_stale && storage.is_blank())) {
      storage.origin = failure;
      storage.note_change();
    }
  }
  const auto fault = std::make_shared<const graph::Check>(
      graph::Check{graph::Check::Kind::Memory, *lack_of_memory_});
  for (size_t op = 0; op < trace_.op_count(); ++op) {
    const auto was_left_out = [&](int32_t slot) { return slots_[slot].stale_from <= op; };
    if (trace_.has_one_owner() || std::ranges::any_of(trace_.results_of(op), was_left_out)) {
      trace_.owner_of(op)->post(fault, /*is_urgent=*/true);
    }
  }
}

}  // namespace torch_ort::backend
