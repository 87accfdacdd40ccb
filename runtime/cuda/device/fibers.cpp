// Fibers switch with _longjmp, because swapcontext makes a system call each time. Its fortified
// version refuses to jump between stacks.
#undef _FORTIFY_SOURCE

#include "runtime/cuda/device/fibers.h"

#include <setjmp.h>  // NOLINT(modernize-deprecated-headers): _setjmp is POSIX
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "runtime/graph/ensure.h"

namespace torch_ort::runtime::cuda {
namespace {

constexpr int kWarpThreads = 32;
constexpr size_t kStackBytes = size_t{64} * 1024;

enum class Stop : uint8_t { AtWarpBarrier, AtBlockBarrier, AtEnd };

struct Fiber {
  std::vector<char> stack = std::vector<char>(kStackBytes);
  jmp_buf state{};
  Stop stop = Stop::AtEnd;
};

struct Scheduler {
  std::deque<Fiber> fibers;
  Fiber* running = nullptr;
  const std::function<void()>* body = nullptr;
  jmp_buf state{};
};

Scheduler& scheduler() {
  static Scheduler instance;
  return instance;
}

void yield(Stop stop) {
  Fiber& fiber = *scheduler().running;
  fiber.stop = stop;
  if (_setjmp(fiber.state) == 0) _longjmp(scheduler().state, 1);
}

// A fiber is made once, and runs one thread of every block from then on.
[[noreturn]] void fiber_main() {
  while (true) {
    yield(Stop::AtEnd);
    (*scheduler().body)();
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  ucontext_t context{};
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_flags = 0, .ss_size = fiber.stack.size()};
  makecontext(&context, fiber_main, 0);
  scheduler().running = &fiber;
  if (_setjmp(scheduler().state) == 0) setcontext(&context);
}

[[gnu::noinline]] void resume(Fiber& fiber) {
  scheduler().running = &fiber;
  if (_setjmp(scheduler().state) == 0) _longjmp(fiber.state, 1);
}

// Where the threads from `begin` to `end` have stopped, which must be the same for all.
Stop common_stop(int begin, int end) {
  auto& fibers = scheduler().fibers;
  const Stop stop = fibers[begin].stop;
  if (std::any_of(fibers.begin() + begin, fibers.begin() + end,
                  [stop](const Fiber& fiber) { return fiber.stop != stop; })) {
    fibers.clear();
    internal_error("some threads of a kernel wait at a barrier that others do not reach");
  }
  return stop;
}

}  // namespace

void run_block(int threads, const std::function<void(int)>& select,
               const std::function<void()>& body) {
  auto& fibers = scheduler().fibers;
  while (std::ssize(fibers) < threads) start(fibers.emplace_back());
  scheduler().body = &body;
  for (Stop block = Stop::AtBlockBarrier; block != Stop::AtEnd; block = common_stop(0, threads)) {
    for (int begin = 0; begin < threads; begin += kWarpThreads) {
      const int end = std::min(begin + kWarpThreads, threads);
      for (Stop warp = Stop::AtWarpBarrier; warp == Stop::AtWarpBarrier;
           warp = common_stop(begin, end)) {
        for (int thread = begin; thread < end; ++thread) {
          select(thread);
          resume(fibers[thread]);
        }
      }
    }
  }
}

void sync_warp() { yield(Stop::AtWarpBarrier); }
void sync_block() { yield(Stop::AtBlockBarrier); }

}  // namespace torch_ort::runtime::cuda
