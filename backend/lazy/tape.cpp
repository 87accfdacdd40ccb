#include "backend/lazy/tape.h"

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "backend/engine/profile.h"
#include "backend/engine/settings.h"
#include "backend/lazy/arguments.h"
#include "backend/lazy/capture.h"
#include "backend/lazy/stages.h"
#include "runtime/aten/streams.h"
#include "runtime/counters.h"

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
// Ctrl-C waits for the running graph, so a trace gets a few tenths of a second of multiply-adds.
constexpr double kMostWorkPerThread = 24e9;
constexpr double kMostGpuWork = 2e13;
// A cut between a broadcast and its reduction would store a value that need never be in memory.
constexpr size_t kFewestFusedOps = 16;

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
  const profile::Timer timer(profile::Phase::Recording);
  const bool wants_line = guard.isActive() && profile::is_torch_profiler_on();
  Capture* capture = Capture::of_this_thread();
  if (capture == nullptr) return record(call, wants_line);
  capture->expect_op();
  if (!capture->runs_ops()) {
    std::optional<OpSite> site;
    if (auto line = explanation::user_line(wants_line)) {
      site = profile::site_of(std::move(*line), call.arguments, call.results);
    }
    return capture->add(*this, call, CallFacts(call), std::move(site));
  }
  try {
    return record(call, wants_line);
  } catch (...) {
    Capture::refuse("an op raised an error");  // which the program may catch
    throw;
  }
}

bool Tape::record(const OpCall& call, bool wants_line) {
  for (const at::Tensor& result : call.results) stop_sharing_clones(result.storage());
  Locked locked(mutex_, wants_line);
  return ((call.op.is_layer || Recipe::any_exists()) && try_keep_as_recipe(locked, call)) ||
         append(locked, call);
}

// Otherwise, the recipes of the call's storages come to an end.
bool Tape::try_keep_as_recipe(Locked& locked, const OpCall& call) {
  if (checker_ || settings().sync || !engine_.traits().recomputes) return false;
  const Recipe::Record record = recorder(locked);
  if (Recipe::any_exists()) {
    if (Recipe::try_extend(call)) return true;
    const auto finish = [&](const at::Tensor& x) {
      if (x.is_privateuseone() && x.numel() != 0) Recipe::finish(lazy_storage(x), record);
    };
    for (const c10::IValue& argument : call.arguments) for_each_tensor(argument, finish);
    std::ranges::for_each(call.results, finish);
  }
  return Recipe::try_begin(call, record);
}

Recipe::Record Tape::recorder(Locked& locked) {
  return [this, &locked](const OpCall& call) {
    ensure(append(locked, call), "a recipe's op cannot be recorded");
  };
}

std::vector<Recipe::Step> Tape::recipe_of(const LazyStorage& storage) {
  const Locked locked(mutex_);
  return storage.recipe ? storage.recipe->steps_to(storage) : std::vector<Recipe::Step>();
}

void Tape::finish_recipe(LazyStorage& storage) {
  Locked locked(mutex_);
  Recipe::finish(storage, recorder(locked));
}

template <class Put, class Note>
bool Tape::append(Locked& locked, const CallFacts& call, StateWatch::Results results, size_t length,
                  const Put& put, const Note& note) {
  if (trace_.ends_with_layer() && trace_.op_count() >= length) cut_for_length(locked);
  if (is_too_slow_for(call)) cut(locked, "the trace reached its limit of work");
  if (has_open_checks() && state_.updates_state(call, results)) {
    verify(locked, "an op was to update a buffer");
  }
  const bool may_spoil_state =
      call.op->has_checks && state_.updates_state_at_indices(call, results);
  size_t known_slots = trace_.slots().size();
  if (!put()) {
    cut(locked, "a storage was used in a second dtype");
    known_slots = 0;
    if (!put()) return false;
  }
  work_ += call.work;
  note_checks(call);
  note();
  if (may_spoil_state) {
    verify(locked, "an op updated a buffer at indices");
  } else if (settings().sync) {
    cut(locked, "TORCH_ORT_SYNC is set");
    for (const LazyStorage* result : results) raise_fault(*result);
  } else if (any_is_shared(std::span(trace_.slots()).subspan(known_slots))) {
    restart(locked, "an op used memory that is shared with a cpu or cuda tensor");
    for (const LazyStorage* result : results) raise_fault(*result);
  } else if (trace_.op_count() >= length + (trace_.has_layers() ? kLongestWait : 0)) {
    cut_for_length(locked);
  }
  return true;
}

bool Tape::append(Locked& locked, const OpCall& call) {
  const CallFacts facts(call);
  std::optional<OpSite> site;
  if (locked.user_line) site = profile::site_of(*locked.user_line, call.arguments, call.results);
  if (Capture* capture = Capture::of_this_thread()) capture->add(*this, call, facts, site);
  c10::SmallVector<LazyStorage*, 4> results;
  for (const at::Tensor& result : call.results) results.push_back(&lazy_storage(result));
  const auto note = [&] {
    runtime::counters().ops_recorded.fetch_add(1, std::memory_order_relaxed);
    if (site) note_site(std::move(*site));
    if (checker_) checker_->check_op(call);
  };
  return append(locked, facts, results, next_cut_, [&] { return trace_.append(call); }, note);
}

void Tape::replay(const Script::Step& step, std::span<const PlaceBinding> places, Draw draw,
                  bool wants_line) {
  Locked locked(mutex_, wants_line);
  c10::SmallVector<LazyStorage*, 4> results;
  for (const StoredOp::Mention& mention : step.op.mentions) {
    LazyStorage* storage = places[mention.place].storage;
    if (storage->recipe) Recipe::finish(*storage, recorder(locked));
    if (mention.is_result) results.push_back(storage);
  }
  const auto note = [&] {
    if (!locked.user_line) return;
    note_site(step.site.value_or(OpSite{*locked.user_line, step.facts.is_differentiating}));
  };
  // A replay is over before an early cut could give a GPU a head start.
  const size_t length = std::max(next_cut_, kLongestTrace);
  const auto put = [&] { return trace_.append(step.op, places, draw); };
  TORCH_CHECK(append(locked, step.facts, results, length, put, note), step.op.op->name,
              " was recorded on separate tensors, but now gets one memory in two dtypes");
}

void Tape::note_site(OpSite site) {
  sites_.resize(trace_.op_count());
  sites_.back() = std::move(site);
}

void Tape::note_checks(const CallFacts& call) {
  if (call.has_new_checks) {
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
  checks_.close_finished();
  const bool must_wait = !checks_.is_empty();
  checks_.send_statuses();
  // A GPU gets all that is pending, so that it has work while the host waits.
  if (must_wait || trace_.ops_to_last_check() != 0) cut(locked, reason);
  has_open_checks_ = false;
  checks_.close();
  if (const Fault fault = Inbox::of_this_thread()->take()) raise(*fault);
}

// One error ends a batch, so its other failures are not raised in the next.
void Tape::raise_fault(const LazyStorage& storage) {
  Fault fault = storage.origin.fault();
  checks_.close_finished();
  if (!fault && !Inbox::are_all_empty()) fault = Inbox::of_this_thread()->take_if_due();
  if (!fault) return;
  checks_.close();
  Inbox::of_this_thread()->take();
  raise(*fault);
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
  if (access != Access::Guard) Capture::refuse(reason);
  Locked locked(mutex_);
  if (storage.recipe) Recipe::finish(storage, recorder(locked));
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
  if (storage.slot != LazyStorage::kNoSlot || storage.is_shared() || storage.recipe) return false;
  locked.buffers.push_back(storage.exchange_buffer(std::move(buffer)));
  storage.origin = {};
  return true;
}

void Tape::wait_before_use(LazyStorage& storage, std::function<void()> wait) {
  const Locked locked(mutex_);
  runner_.buffer_of(storage);  // which waits for an earlier one
  storage.wait_for_contents = std::make_unique<std::function<void()>>(std::move(wait));
}

bool Tape::is_blank(LazyStorage& storage) {
  const Locked locked(mutex_);
  return storage.slot == LazyStorage::kNoSlot && !storage.buffer() && !storage.recipe &&
         storage.origin.is_sound();
}

void Tape::note_held(size_t bytes) {
  Locked locked(mutex_);
  if (trace_.op_count() == 0) return;
  held_bytes_ += bytes;
  if (held_bytes_ > kMaxHeldBytes) cut(locked, "pending ops held too much memory");
}

bool Tape::is_too_slow_for(const CallFacts& call) const {
  if (work_ < kMostWorkPerThread || next_cut_ == kLongestOptimizerTrace) return false;
  const double most =
      engine_.traits().is_asynchronous ? kMostGpuWork : kMostWorkPerThread * at::get_num_threads();
  return work_ >= most &&
         (call.op->is_layer || call.op->is_slow || trace_.op_count() >= kFewestFusedOps);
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
    sites_.clear();
    if (checker_) checker_->forget();
    held_bytes_ = 0;
    work_ = 0;
    state_.note_cut();
  });
  if (!trace_.close()) return;
  try {
    engine_.executor->check_not_capturing();
    run(locked, reason);
  } catch (const c10::Error& error) {
    fail_trace(error.what_without_backtrace());
    throw;
  } catch (const std::exception& error) {
    fail_trace(error.what());
    throw;
  }
  if (const Fault fault = Inbox::of_this_thread()->take_lack_of_memory()) raise(*fault);
}

void Tape::run(Locked& locked, std::string_view reason) {
  const profile::Timer timer(profile::Phase::Launching);
  const runtime::OnDefaultStream stream(engine_.memory);
  Damage damage;
  std::optional<std::string> lack_of_memory;
  try {
    checks_.close_finished();
    const bool doubts_inputs = !checks_.is_empty() || Verdict::any_has_failed();
    const auto [is_clear, covers_all_checks] = clear_updates(runner_, trace_, doubts_inputs);
    if (is_clear) {
      run_once(locked, reason, trace_, covers_all_checks, damage);
      if (checker_) checker_->check_graph();
      return;
    }
  } catch (const c10::OutOfMemoryError& error) {
    lack_of_memory = error.what_without_backtrace();
  }
  Stages stages(runner_, trace_, locked.buffers, [&](const Trace& part, Damage& of_part) {
    run_once(locked, reason, part, false, of_part);
  });
  if (lack_of_memory) {
    stages.note_lack_of_memory(damage, *lack_of_memory);
    engine_.executor->empty_cache();
  }
  if (!lack_of_memory || next_cut_ != kLongestOptimizerTrace) stages.run_what_can_run();
  if (lack_of_memory) engine_.executor->empty_cache();
  stages.finish();
}

// `trace` is the pending one, or a part of it. If it `is_checked`, its checks have passed already.
void Tape::run_once(Locked& locked, std::string_view reason, const Trace& trace, bool is_checked,
                    Damage& damage) {
  explanation::Preparation work;
  const auto executable = runner_.plan(trace, work);
  if (executable->graph()->outputs.empty()) return;
  const std::vector<size_t>& check_ops = executable->source().check_ops;
  const bool has_checks = !is_checked && trace.ops_to_last_check() != 0 && !check_ops.empty();
  // A training step will wait for them, and should not wait for the layers too.
  const bool is_awaited = has_checks && state_.is_training() && engine_.traits().is_asynchronous;
  std::optional<Flags> early;
  if (is_awaited && trace.has_layers()) early = runner_.check_early(trace, trace.op_count());
  const auto leave_open = [&](std::shared_ptr<Verdict> verdict) {
    if (!has_checks || !verdict) return;
    if (is_awaited) verdict->send_status();
    std::vector<std::shared_ptr<Inbox>> owners;
    owners.reserve(check_ops.size());
    for (const size_t op : check_ops) owners.push_back(trace.owner_of(op));
    checks_.add(std::move(verdict), std::move(owners), std::move(early));
  };
  const bool is_whole = &trace == &trace_;
  const auto sites = std::span(sites_).first(is_whole ? sites_.size() : 0);
  try {
    leave_open(runner_.run(*executable, trace, is_whole, locked.buffers, damage, sites));
  } catch (const c10::OutOfMemoryError&) {
    leave_open(damage.verdict);
    throw;
  }
  if (locked.user_line) explanation::add_graph(*locked.user_line, reason, work, *executable);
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
