#pragma once

// Collects the times that `python -m torch_ort run` reports: the host's by phase, and those of ops
// by source line. While no profile is taken, each hook costs the test of one flag.

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <array>
#include <atomic>
#include <chrono>
#include <compare>
#include <map>
#include <set>
#include <string>

#include "backend/engine/engine.h"
#include "backend/engine/op_sites.h"

namespace torch_ort::aten_ops {
struct Operator;
}

namespace torch_ort::backend::profile {

// torch_ort/_diagnostics/profile.py has the same phases and kinds, in the same order.
enum class Phase : uint8_t {
  Steps,      // kernels and library calls
  Fallbacks,  // PyTorch's kernels, for ops that have no rule
  Transfers,  // copies to and from the device
  Planning,   // finding, lowering, planning, compiling and binding graphs
  Launching,  // the rest of a run: allocating its memory, and preparing frozen weights
  Recording,  // checking ops and appending them to the tape
  Profiling,  // the profile's own work
};
inline constexpr size_t kPhases = 7;

enum class Kind : uint8_t { Compute, Copy, Fallback, Transfer, WholeGraph };

// What the calls that are added up in one row have in common.
struct Key {
  std::string line;
  bool is_backward = false;
  Kind kind = Kind::Compute;
  std::string op;
  std::vector<graph::Ints> shapes;

  auto operator<=>(const Key&) const = default;
};

struct Amounts {
  int64_t calls = 1;
  double seconds = 0;
  int64_t flops = 0;
  int64_t copied_bytes = 0;
  std::set<std::string> fused;  // the other ops whose time is included
};

struct Profile {
  double seconds = 0;  // since the backend's first work
  std::array<double, kPhases> phases{};
  std::map<Key, Amounts> rows;
};

inline std::atomic<bool> is_started = false;
inline bool is_on() { return is_started.load(std::memory_order_relaxed); }
// Whether torch.profiler is recording this thread's ops.
bool is_torch_profiler_on();

// "aten::add.Tensor" is "aten::add" in a profile.
inline std::string without_overload(std::string_view op) {
  return std::string(op.substr(0, op.find('.')));
}

// The number of ops, and the most frequent ones.
std::string summarize(std::span<const aten_ops::Operator* const> ops);

// One profile is taken at a time, of all threads.
void start();
Profile stop();
void add(Key key, Amounts amounts);

// Charges the time of its scope to a phase, less that of the timers inside it.
class Timer {
 public:
  explicit Timer(Phase phase) : phase_(phase) {
    if (is_on()) begin();
  }
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() {
    if (is_running_) end();
  }

  // The time that it has to charge so far.
  double seconds() const;
  void charge_to(Phase phase) { phase_ = phase; }

 private:
  using Clock = std::chrono::steady_clock;

  void begin();
  void end();

  Phase phase_;
  bool is_running_ = false;
  Timer* outer_ = nullptr;
  Clock::time_point start_;
  Clock::duration nested_{};
};

// The site of a call that is made now, with the shapes of its tensors. A call that takes no tensors
// gets those of its results.
OpSite site_of(std::string user_line, c10::ArrayRef<c10::IValue> arguments,
               std::span<const at::Tensor> results = {});

// Does work outside of any graph, such as a fallback, and adds a row for it. Call it only while
// is_on(), and with no lock held. A copy or a transfer counts the bytes of its first argument.
void time_call(const Engine& engine, Kind kind, const std::string& op,
               c10::ArrayRef<c10::IValue> arguments, c10::function_ref<void()> work);

// Adds a row for a fallback of a compiled graph's, which Python has run and timed.
void add_fallback(const std::string& op, std::string line, std::vector<graph::Ints> shapes,
                  double seconds);

// Calls one of PyTorch's kernels by calling `call`, and times that if a profile is taken.
template <class Call>
void time_fallback(const Engine& engine, const std::string& op,
                   c10::ArrayRef<c10::IValue> arguments, const Call& call) {
  is_on() ? time_call(engine, Kind::Fallback, op, arguments, [&] { call(); }) : void(call());
}

// Makes a copy of a tensor by calling `copy`, and times that if a profile is taken.
template <class Copy>
void time_copy(const Engine& engine, Kind kind, const char* name, const at::Tensor& tensor,
               const Copy& copy) {
  is_on() ? time_call(engine, kind, name, c10::IValue(tensor), [&] { copy(); }) : void(copy());
}

}  // namespace torch_ort::backend::profile
