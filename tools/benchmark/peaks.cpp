// Prints the best rate that all threads reach together on one unit of the processor: operations a
// second for FMA, BF16 and VNNI, and bytes read a second for memory. Prints 0 for a unit that the
// processor lacks. Usage: peaks UNIT THREADS

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = long long __attribute__((vector_size(kVectorBytes)));

constexpr int kLaps = 10;
constexpr int kIterations = 2'000'000;
// Independent sums, enough to hide the instructions' latency.
constexpr int kSums = kVectorBytes == 32 ? 12 : 24;
constexpr int64_t kMemoryBytes = int64_t{1} << 29;

// Keeps the compiler from folding or dropping the computation of `value`.
template <typename T>
void escape(T& value) {
#ifdef __x86_64__
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

template <typename Work>
double best_seconds(int threads, Work work) {
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int lap = 0; lap < kLaps; ++lap) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> workers;
    for (int thread = 0; thread < threads; ++thread) workers.emplace_back(work, thread);
    for (auto& worker : workers) worker.join();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

// `multiply_add(sum, x)` is one instruction, on operands of `operand_bytes` each.
template <typename Vector, typename MultiplyAdd>
double arithmetic_rate(int threads, int operand_bytes, MultiplyAdd multiply_add) {
  const double seconds = best_seconds(threads, [&](int) {
    Vector sums[kSums] = {}, x = {};
    for (int i = 0; i < kIterations; ++i) {
#pragma GCC unroll 24
      for (auto& sum : sums) {
        escape(x);
        sum = multiply_add(sum, x);
        escape(sum);
      }
    }
  });
  return 2.0 * kVectorBytes / operand_bytes * kSums * kIterations * threads / seconds;
}

// Each thread reads several streams at once, which keeps more requests in flight than one does.
double memory_rate(int threads) {
  constexpr int kStreams = 4;
  const int64_t length = kMemoryBytes / kVectorBytes / threads / kStreams;
  const std::vector<Words> memory(length * kStreams * threads, Words{1});
  const double seconds = best_seconds(threads, [&](int thread) {
    const Words* start = &memory[thread * kStreams * length];
    Words sum = {};
    for (int64_t i = 0; i < length; ++i) {
      for (int stream = 0; stream < kStreams; ++stream) sum += start[stream * length + i];
    }
    escape(sum);
  });
  return static_cast<double>(memory.size()) * kVectorBytes / seconds;
}

double rate(const std::string& unit, int threads) {
  if (unit == "memory") return memory_rate(threads);
  if (unit == "FMA") {
    return arithmetic_rate<Floats>(threads, 4, [](Floats sum, Floats x) { return sum + x * x; });
  }
#ifdef __AVX512BF16__
  if (unit == "BF16") {
    return arithmetic_rate<Floats>(threads, 2, [](Floats sum, Floats x) -> Floats {
      const auto pairs = reinterpret_cast<__m512bh>(x);
      return _mm512_dpbf16_ps(sum, pairs, pairs);
    });
  }
#endif
#if defined(__AVX512VNNI__)
  if (unit == "VNNI") {
    return arithmetic_rate<Words>(
        threads, 1, [](Words sum, Words x) -> Words { return _mm512_dpbusd_epi32(sum, x, x); });
  }
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
  if (unit == "VNNI") {
    return arithmetic_rate<Words>(
        threads, 1, [](Words sum, Words x) -> Words { return _mm256_dpbusd_avx_epi32(sum, x, x); });
  }
#endif
  return 0;
}

}  // namespace

int main(int, char** arguments) {
  std::cout << rate(arguments[1], std::stoi(arguments[2])) << '\n';
}
