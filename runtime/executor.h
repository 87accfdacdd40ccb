#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime {

inline constexpr int64_t kBufferAlignment = 16;
// Freezing weights makes a copy, which must not be what exhausts the memory.
inline constexpr int64_t kMostFrozenBytes = int64_t{1} << 30;

// The runs that a weight must stay the same before it is frozen again, given the number for the
// time before. Freezing costs a few runs, so waiting longer would save little, and delay each new
// model.
constexpr int64_t longer_patience(int64_t runs) { return std::min<int64_t>(4 * runs, 32); }

// Lets a run take the memory of its outputs late, and give that of its inputs back early.
struct Turnover {
  std::function<void*(size_t output)> allocate;
  std::function<void(size_t input)> finish_with;  // it may name inputs past the caller's
};

// How far a run that failed had come with an output.
enum class Progress : uint8_t { Untouched, Partial, Finished };

// Is told the time that each step of a run took.
class StepObserver;

// What one run of a graph reads and writes. Buffers are dense and in the executor's memory, and the
// caller allocates them all. Inputs are aligned as the executor asks, and new outputs to
// kBufferAlignment.
struct Bindings {
  std::span<void* const> inputs;
  std::span<void* const> outputs;
  std::span<const int64_t> scalars;  // in host memory: the bits of each int64 or float64
  void* status = nullptr;            // an int32 for each check, if the graph has any
  // For each input, a number that stands for its contents and no others, or 0 if there is none. An
  // executor may prepare weights whose stamps stay the same. Empty to forbid that.
  std::span<const uint64_t> stamps;
  // Only if Program::gains_from_freeing(). The outputs that it is to allocate are then null.
  const Turnover* turnover = nullptr;
  // Empty, or Untouched for each output. A run that raises updates it, if it may have written over
  // or freed an input. The status then holds for the outputs that are finished.
  std::span<Progress> progress;
  StepObserver* observer = nullptr;  // only while a profile is taken
};

// An output that may be written over an input of the same size, which the caller no longer needs.
struct Donation {
  size_t input;
  size_t output;
};

using Donations = std::vector<Donation>;

// When a run uses a buffer. A step is one kernel or library call.
struct Lifetime {
  enum class Role : uint8_t { Input, Intermediate, Output };

  Role role;
  graph::Op op;  // that computes it
  int64_t bytes;
  int64_t first_step;
  int64_t last_step;
};

// A graph that is ready to run, at one set of sizes. Any thread may run it.
class Program {
 public:
  virtual ~Program() = default;
  virtual void run(const Bindings& bindings) = 0;
  // The offered donations that are safe. For these, an output may be bound to the input's address.
  virtual const Donations& donations() const = 0;
  // `graph` is the one that it was compiled from.
  virtual std::vector<Lifetime> lifetimes(const graph::Graph& graph) const = 0;
  // The text of its generated kernels.
  virtual std::vector<std::string> kernel_sources() const { return {}; }
  // Whether a run would need much less memory if it freed these inputs at their last use.
  virtual bool gains_from_freeing(const std::vector<bool>& /*spent*/) const { return false; }
  // About how much host memory it takes, beyond what it shares with others.
  virtual size_t bytes_held() const { return 0; }
};

// A graph that has been planned for all the sizes that pass its table's guards (size_table.h).
class GeneralProgram {
 public:
  virtual ~GeneralProgram() = default;
  // `values` are those of the table's entries. The graph must outlive the result.
  virtual std::unique_ptr<Program> bind(const graph::Ints& values) const = 0;
  virtual size_t bytes_held() const = 0;
};

// What an executor can do. The rest of the backend asks these, and never for its name.
struct Traits {
  bool is_asynchronous = false;   // the host goes on while a graph runs
  bool fuses_dropout = false;     // its attention drops weights without storing them
  bool recomputes = false;        // it gains when a backward graph computes cheap values again
  bool tracks_sizes = false;      // one plan can serve many sizes, through compile_general()
  bool freezes_weights = false;   // it prepares weights that do not change, such as by packing them
  bool freezes_casts = false;     // it keeps the casts of such weights too
  bool runs_recurrences = false;  // a recurrent layer is a library call, and not a loop of steps
  bool saves_gates = false;       // such a layer keeps its gates for the backward pass
  bool calls_kernels = false;     // it runs Aten nodes that have no body
  bool runs_overlap = false;      // several threads may run its programs at the same time
  int64_t input_alignment = 1;    // a power of two that each input's address must be a multiple of
};

class Executor {
 public:
  explicit Executor(const Traits& traits) : traits_(traits) {}
  virtual ~Executor() = default;
  const Traits& traits() const { return traits_; }
  // The graph's sizes are concrete. A graph that differs from an earlier one only in sizes is
  // cheap to compile, because it finds that one's session or kernels.
  virtual std::unique_ptr<Program> compile(const graph::Graph& graph, const Donations& offered) = 0;
  // The graph's sizes may be tracked ones. Not every executor can do this. `steady` is empty, or
  // has for each input the stamp that it is expected to keep, or else 0.
  virtual std::unique_ptr<GeneralProgram> compile_general(const graph::Graph& /*graph*/,
                                                          const Donations& /*offered*/,
                                                          std::span<const uint64_t> /*steady*/) {
    internal_error("this executor needs concrete sizes");
  }
  // The inputs for which that makes a difference.
  virtual std::vector<size_t> find_weights(const graph::Graph& /*graph*/) const { return {}; }
  // Returns memory that is kept between runs.
  virtual void empty_cache() = 0;
  // Waits for all that has been issued to its device.
  virtual void synchronize() {}
  // Raises if this thread's work is going into a CUDA graph of the user's.
  virtual void check_not_capturing() const {}

 private:
  Traits traits_;
};

using Options = std::map<std::string, std::string>;

}  // namespace torch_ort::runtime
