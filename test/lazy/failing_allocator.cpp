// Preloaded into a test's process, it makes the allocations of PyTorch's cpu tensors fail on
// request.

#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <cstddef>

namespace {

std::atomic<long> seen = 0;
std::atomic<long> first_failure = 0;
std::atomic<long> failures = 0;

}  // namespace

// Returns the number of allocations since the last call.
extern "C" long fail_allocations(long first, long count) {
  first_failure = first;
  failures = count;
  return seen.exchange(0);
}

extern "C" int posix_memalign(void** memory, size_t alignment, size_t bytes) noexcept {
  static const auto real =
      reinterpret_cast<int (*)(void**, size_t, size_t)>(dlsym(RTLD_NEXT, "posix_memalign"));
  const long number = seen++;
  const bool fails = number >= first_failure && number - first_failure < failures;
  return fails ? ENOMEM : real(memory, alignment, bytes);
}
