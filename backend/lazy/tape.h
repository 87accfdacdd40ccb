#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "backend/lazy/open_checks.h"
#include "backend/lazy/recipe.h"
#include "backend/lazy/script.h"
#include "backend/lazy/state_watch.h"
#include "backend/lazy/trace_runner.h"

namespace torch_ort::backend {

enum class Access : uint8_t {
  Read,
  Write,
  Guard,  // a read that a replay can repeat
};

// Follows what a tape does. The tape calls it under its lock.
class TapeObserver {
 public:
  virtual ~TapeObserver() = default;
  // After the call was appended to the trace.
  virtual void check_op(const OpCall& call) = 0;
  // After the trace has run.
  virtual void check_graph() = 0;
  // When the trace is gone.
  virtual void forget() = 0;
};

// Records a device's ops, and runs them when a value is needed. Any thread may call it.
class Tape {
 public:
  // `checker` may be null.
  Tape(Engine& engine, std::unique_ptr<TapeObserver> checker);

  Engine& engine() const { return engine_; }

  // Returns false if a trace cannot express the call.
  bool record(const OpCall& call);
  // Appends a step of a script. With `wants_line`, a profiler is told where the replay was called.
  void replay(const Script::Step& step, std::span<const PlaceBinding> places, Draw draw,
              bool wants_line);
  // Runs what is pending, and starts counting toward the next cut afresh.
  void flush(std::string_view reason);
  // Verifies and flushes. The next trace may be as long as a whole optimizer step, and is not
  // run in parts for lack of memory.
  void begin_long_trace(std::string_view reason);

  // Whether there may be checks, pending or run, that no one has looked at.
  bool has_open_checks() const {
    return has_open_checks_.load(std::memory_order_relaxed) || !Inbox::are_all_empty();
  }
  // Raises if one of this thread's fails. On a GPU, it waits for no more than it must.
  void verify(std::string_view reason);
  // The same, but only if autograd has kept an op since the last read.
  void verify_in_training(std::string_view reason);
  // Whether the storage has no value, and no pending op gives it one.
  bool is_lost(LazyStorage& storage);

  // The storage's buffer, up to date. Raises if its contents depend on a failed check, or if this
  // thread has caused a failure that no read would show. With Access::Write, no pending op reads it
  // either.
  c10::Storage materialize(LazyStorage& storage, Access access,
                           std::string_view reason = "a value was read");
  // Gives a storage new contents. Returns false, and does nothing, if a pending op uses it.
  bool try_replace(LazyStorage& storage, c10::Storage buffer);
  // The next run or read that needs the storage's buffer calls `wait` first.
  void wait_before_use(LazyStorage& storage, std::function<void()> wait);
  // The steps to the storage's contents, if those are still a recipe.
  std::vector<Recipe::Step> recipe_of(const LazyStorage& storage);
  // Records those steps, if there are any.
  void finish_recipe(LazyStorage& storage);
  // Whether the storage has never held anything.
  bool is_blank(LazyStorage& storage);
  // Counts memory that pending ops may keep alive, and cuts the trace if there is too much.
  void note_held(size_t bytes);

 private:
  // Holds the lock. What may call into Python, as freeing a buffer does, is done before or after.
  struct Locked {
    explicit Locked(std::mutex& mutex, bool wants_line = false)
        : user_line(explanation::user_line(wants_line)), lock(mutex) {}

    std::optional<std::string> user_line;  // while explain() or a profile is on
    std::vector<Trace::Slot> slots;
    Retired buffers;
    std::lock_guard<std::mutex> lock;
  };

  bool record(const OpCall& call, bool wants_line);
  bool append(Locked& locked, const OpCall& call);
  // `put` appends the op to the trace, and `note` follows it. The trace is cut from `length` ops
  // on.
  template <class Put, class Note>
  bool append(Locked& locked, const CallFacts& call, StateWatch::Results results, size_t length,
              const Put& put, const Note& note);
  void note_site(OpSite site);
  bool try_keep_as_recipe(Locked& locked, const OpCall& call);
  Recipe::Record recorder(Locked& locked);
  void note_checks(const CallFacts& call);
  void verify(Locked& locked, std::string_view reason);
  void raise_fault(const LazyStorage& storage);
  bool is_too_slow_for(const CallFacts& call) const;
  void cut_for_length(Locked& locked);
  void restart(Locked& locked, std::string_view reason);
  void cut(Locked& locked, std::string_view reason);
  void run(Locked& locked, std::string_view reason);
  void run_once(Locked& locked, std::string_view reason, const Trace& trace, bool is_checked,
                Damage& damage);
  void fail_trace(const std::string& reason);

  Engine& engine_;
  const size_t first_cut_;
  std::mutex mutex_;
  Trace trace_;
  std::vector<OpSite> sites_;  // of the trace's ops, up to the last that a profile saw
  std::unique_ptr<TapeObserver> checker_;
  size_t next_cut_;
  size_t held_bytes_ = 0;
  double work_ = 0;  // of the pending ops, in multiply-adds
  TraceRunner runner_;
  OpenChecks checks_;
  std::atomic<bool> has_open_checks_ = false;
  StateWatch state_;
};

}  // namespace torch_ort::backend
