#pragma once

// The threads and the temporary memory that a step works with.

#include <c10/core/Allocator.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace torch_ort::runtime::cpu {

inline constexpr int64_t kCacheLine = 64;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// The size of the fewest equal parts of at most about `most`, as a multiple.
constexpr int64_t even_part(int64_t size, int64_t most, int64_t multiple) {
  return round_up(divide_up(size, divide_up(size, most)), multiple);
}

// How many floats a core can keep in its second-level cache, with room for what streams past.
int64_t cached_floats();

// How many of PyTorch's threads are worth waking for work of about this many cycles.
int64_t threads_for(int64_t cycles);

// Divides the numbers up to `count` evenly among the threads.
void share_out(int64_t count, int64_t threads,
               c10::function_ref<void(int64_t begin, int64_t end)> work);

// Starts from the same shares, but a thread that is done takes pieces of its neighbours', so a core
// that is slower or busier does not hold the rest up. Where the pieces are cut does not depend on
// who takes them. `thread` is less than `threads`.
using Piece = c10::function_ref<void(int64_t thread, int64_t begin, int64_t end)>;
void balance(int64_t count, int64_t threads, Piece work);

// Memory that this thread has to itself, until it asks again. It is for what fits a core's caches.
void* thread_memory(int64_t bytes);

// Floats that are borrowed for one step. Their memory is kept for the next, since new pages cost
// more than the work on them.
class Workspace {
 public:
  explicit Workspace(int64_t count);
  Workspace(Workspace&&) = default;
  Workspace& operator=(Workspace&&) = delete;
  ~Workspace();

  float* data() const { return static_cast<float*>(memory_.get()); }

  // Frees those that are not borrowed now.
  static void empty_cache();

 private:
  c10::DataPtr memory_;
  int64_t count_ = 0;
};

}  // namespace torch_ort::runtime::cpu
