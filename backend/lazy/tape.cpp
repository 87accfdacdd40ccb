#include "backend/lazy/tape.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "backend/engine/settings.h"
#include "backend/lazy/autograd_state.h"
#include "backend/lazy/salvage.h"
#include "runtime/aten_memory.h"
#include "runtime/counters.h"
#include "runtime/streams.h"

namespace torch_ort::backend {
namespace {

// A trace is cut at this many ops. On a GPU, the first cut after a read comes sooner, to give it
// work while the host records, and each one after that is twice as long. cuda-host cuts alike,
// so that it runs the plans that a GPU would.
constexpr size_t kLongestTrace = 2048;
constexpr size_t kFirstGpuTrace = 128;
// A cut stores every tensor that is alive, such as a widened weight or repeated heads. Few are
// alive once a layer has returned, so in a trace with layers a cut waits this many ops for that.
constexpr size_t kLongestWait = 64;
constexpr size_t kLongestOptimizerTrace = 32768;
constexpr size_t kMaxHeldBytes = size_t{1} << 30;

bool any_is_shared(std::span<const Trace::Slot> slots) {
  return std::ranges::any_of(slots, [](const auto& slot) { return slot.storage->is_shared(); });
}

}  // namespace

Tape::Tape(Engine& engine, std::unique_ptr<TapeObserver> checker)
    : engine_(engine),
      first_cut_(engine.traits().is_asynchronous ? kFirstGpuTrace : kLongestTrace),
      checker_(std::move(checker)),
      next_cut_(first_cut_),
      runner_(engine) {}

bool Tape::record(const OpCall& call) {
  RECORD_FUNCTION("torch_ort::record", c10::ArrayRef<const c10::IValue>());
  for (const at::Tensor& result : call.results) stop_sharing_clones(result.storage());
  Locked locked(mutex_);
  if (trace_.ends_with_layer() && trace_.op_count() >= next_cut_) cut_for_length(locked);
  if (has_open_checks() && state_.updates_state(call)) {
    verify(locked, "an op was to update a buffer");
  }
  const bool may_spoil_state = call.op.has_checks && state_.updates_state_at_indices(call);
  if (may_spoil_state) {
    verify(locked, "an op was to update a buffer");
    cut(locked, "an op was to update a buffer at indices");
  }
  size_t known_slots = trace_.slots().size();
  if (!trace_.append(call)) {
    cut(locked, "a storage was used in a second dtype");
    known_slots = 0;
    if (!trace_.append(call)) return false;
  }
  runtime::counters().ops_recorded.fetch_add(1, std::memory_order_relaxed);
  note_checks(call);
  if (checker_) checker_->check_op(call);
  if (may_spoil_state) run_or_undo(locked, lazy_storage(call.results.front()));
  if (settings().sync) {
    cut(locked, "TORCH_ORT_SYNC is set");
    for (const at::Tensor& result : call.results) raise_fault(lazy_storage(result));
  } else if (any_is_shared(std::span(trace_.slots()).subspan(known_slots))) {
    restart(locked, "an op used memory that is shared with a cpu or cuda tensor");
    for (const at::Tensor& result : call.results) raise_fault(lazy_storage(result));
  } else if (trace_.op_count() >= next_cut_ + (trace_.has_layers() ? kLongestWait : 0)) {
    cut_for_length(locked);
  }
  return true;
}

// The trace is one op that writes `storage`. If its check fails, that keeps what it held.
void Tape::run_or_undo(Locked& locked, LazyStorage& storage) {
  const runtime::OnDefaultStream stream(engine_.memory);
  if (runner_.check_early(trace_).are_clear()) return;
  const runtime::PlainDispatch plain;
  const auto contents = [&] {
    return runtime::bytes_of(storage.buffer(), static_cast<int64_t>(storage.bytes));
  };
  const at::Tensor before = contents().clone();
  const Origin origin = storage.origin;
  cut(locked, "an op that updates a buffer had a bad index");
  if (const auto fault = checks_.close()) {
    contents().copy_(before);
    storage.origin = origin;
    raise(*fault);
  }
}

void Tape::note_checks(const OpCall& call) {
  if (call.op.has_checks && !is_in_built_in_derivative()) {
    trace_.note_checks();
    has_open_checks_ = true;
    state_.note_checks(trace_);
  }
  state_.note_call(call);
}

void Tape::verify(std::string_view reason) {
  Locked locked(mutex_);
  verify(locked, reason);
}

void Tape::verify_in_training(std::string_view reason) {
  Locked locked(mutex_);
  if (state_.is_training() && has_open_checks()) verify(locked, reason);
}

void Tape::verify(Locked& locked, std::string_view reason) {
  const bool must_wait = !checks_.is_empty() && engine_.traits().is_asynchronous;
  checks_.send_statuses();
  // A GPU gets all that is pending, so that it has work while the host waits.
  if (must_wait || trace_.ops_to_last_check() != 0) cut(locked, reason);
  has_open_checks_ = false;
  if (const auto fault = checks_.close()) raise(*fault);
}

// One error ends a batch, so its other failures are not raised in the next.
void Tape::raise_fault(const LazyStorage& storage) {
  if (const graph::Check* fault = storage.origin.fault()) {
    checks_.close();
    raise(*fault);
  }
}

bool Tape::is_lost(LazyStorage& storage) {
  const Locked locked(mutex_);
  const bool is_written =
      storage.slot != LazyStorage::kNoSlot && trace_.slots()[storage.slot].written;
  return !is_written && storage.origin.fault() != nullptr;
}

void Tape::flush(std::string_view reason) {
  Locked locked(mutex_);
  restart(locked, reason);
}

void Tape::begin_long_trace(std::string_view reason) {
  Locked locked(mutex_);
  verify(locked, reason);
  cut(locked, reason);
  next_cut_ = kLongestOptimizerTrace;
}

c10::Storage Tape::materialize(LazyStorage& storage, Access access, std::string_view reason) {
  Locked locked(mutex_);
  if (storage.slot != LazyStorage::kNoSlot &&
      (access == Access::Write || trace_.slots()[storage.slot].written || !storage.buffer())) {
    restart(locked, reason);
  }
  // The caller's stream may be another, and must see what has been issued.
  const runtime::OnDefaultStream stream(engine_.memory);
  raise_fault(storage);
  storage.origin = {};
  if (access == Access::Write) storage.note_change();
  return runner_.buffer_of(storage);
}

bool Tape::try_replace(LazyStorage& storage, c10::Storage buffer) {
  Locked locked(mutex_);
  if (storage.slot != LazyStorage::kNoSlot || storage.is_shared()) return false;
  locked.buffers.push_back(storage.exchange_buffer(std::move(buffer)));
  storage.origin = {};
  return true;
}

bool Tape::is_blank(LazyStorage& storage) {
  const Locked locked(mutex_);
  return storage.slot == LazyStorage::kNoSlot && !storage.buffer() && storage.origin.is_sound();
}

void Tape::note_held(size_t bytes) {
  Locked locked(mutex_);
  if (trace_.op_count() == 0) return;
  held_bytes_ += bytes;
  if (held_bytes_ > kMaxHeldBytes) cut(locked, "pending ops held too much memory");
}

void Tape::cut_for_length(Locked& locked) {
  next_cut_ = std::min(2 * next_cut_, kLongestTrace);
  cut(locked, "the trace reached its length limit");
}

void Tape::restart(Locked& locked, std::string_view reason) {
  const auto afterwards = c10::make_scope_exit([&] {
    next_cut_ = first_cut_;
    state_.note_read();
  });
  cut(locked, reason);
}

void Tape::cut(Locked& locked, std::string_view reason) {
  const auto cleanup = c10::make_scope_exit([&] {
    std::move(trace_.slots().begin(), trace_.slots().end(), std::back_inserter(locked.slots));
    trace_.clear();
    if (checker_) checker_->forget();
    held_bytes_ = 0;
    state_.note_cut();
  });
  if (!trace_.close()) return;
  Damage damage;
  try {
    engine_.executor->check_not_capturing();
    run(locked, reason, damage);
  } catch (const c10::OutOfMemoryError& error) {
    salvage(locked, damage, error.what_without_backtrace());
    throw;
  } catch (const c10::Error& error) {
    fail_trace(error.what_without_backtrace());
    throw;
  } catch (const std::exception& error) {
    fail_trace(error.what());
    throw;
  }
}

void Tape::run(Locked& locked, std::string_view reason, Damage& damage) {
  const runtime::OnDefaultStream stream(engine_.memory);
  explanation::Preparation work;
  const auto executable = runner_.plan(trace_, work);
  const bool has_checks = trace_.ops_to_last_check() != 0 && !executable->graph()->checks.empty();
  // A training step will wait for them, and should not wait for the layers too.
  const bool is_awaited = has_checks && state_.is_training() && engine_.traits().is_asynchronous;
  std::optional<Flags> early;
  if (is_awaited && trace_.has_layers()) early = runner_.check_early(trace_);
  const auto verdict = runner_.run(*executable, trace_, true, locked.buffers, damage);
  if (is_awaited) verdict->send_status();
  if (has_checks) checks_.add(verdict, std::move(early));
  if (checker_) checker_->check_graph();
  if (locked.user_line) explanation::add_graph(*locked.user_line, reason, work, *executable);
}

void Tape::salvage(Locked& locked, const Damage& damage, const std::string& reason) {
  const runtime::OnDefaultStream stream(engine_.memory);
  Salvage salvage(runner_, checks_, trace_, locked.buffers, damage);
  try {
    engine_.executor->empty_cache();
    if (next_cut_ != kLongestOptimizerTrace) salvage.run_what_fits();
    engine_.executor->empty_cache();
  } catch (const std::exception&) {
    fail_trace(reason);
    throw;
  }
  salvage.finish(lost_to(reason));
}

// What the trace was to write must not pass for a result.
void Tape::fail_trace(const std::string& reason) {
  const Origin failure = lost_to(reason);
  for (const Trace::Slot& slot : trace_.slots()) {
    if (!slot.written) continue;
    slot.storage->origin = failure;
    slot.storage->note_change();
  }
}

}  // namespace torch_ort::backend
