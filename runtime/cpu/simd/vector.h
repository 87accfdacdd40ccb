#pragma once

// Vectors of the width that this copy of the kernels is compiled for.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {

#if defined(__AVX512F__)
inline constexpr int64_t kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int64_t kVectorBytes = 32;
#else
inline constexpr int64_t kVectorBytes = 16;
#endif

template <class T, int64_t Lanes>
struct VectorOf {
  using Type [[gnu::vector_size(Lanes * sizeof(T))]] = T;
};

template <class T>
inline constexpr int64_t kLanesOf = kVectorBytes / sizeof(T);
template <class T, int64_t Lanes = kLanesOf<T>>
using Vector = typename VectorOf<T, Lanes>::Type;

inline constexpr int64_t kLanes = kLanesOf<float>;
using Floats = Vector<float>;
using Words = Vector<int32_t>;

// Calls `action` with each index as a constant, so that arrays of vectors stay in registers.
template <int64_t Count, class Action>
[[gnu::always_inline]] inline void unroll(const Action& action) {
  [&]<int64_t... Index>(std::integer_sequence<int64_t, Index...>) __attribute__((always_inline)) {
    (action(std::integral_constant<int64_t, Index>()), ...);
  }(std::make_integer_sequence<int64_t, Count>());
}

template <class T>
Vector<T> splat(T value) {
  return value - Vector<T>{};
}

template <class T>
Vector<T> lane_numbers() {
  return []<size_t... Lane>(std::index_sequence<Lane...>) {
    return Vector<T>{static_cast<T>(Lane)...};
  }(std::make_index_sequence<kLanesOf<T>>());
}

template <class T>
Vector<T> load(const T* from) {
  Vector<T> vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <class T>
void store(T* to, Vector<T> vector) {
  std::memcpy(to, &vector, sizeof(vector));
}

// These two touch only the first `count` lanes' memory. The other lanes are loaded as zeros.
// Masks are slow on AMD's processors, so a whole vector does without.
template <class T>
Vector<T> load(const T* from, int64_t count) {
  if (count == kLanesOf<T>) return load(from);
  const auto words = static_cast<int32_t>(count * sizeof(T) / 4);
#if defined(__AVX512F__)
  return std::bit_cast<Vector<T>>(_mm512_maskz_loadu_ps((1U << words) - 1, from));
#elif defined(__AVX2__)
  const auto mask = std::bit_cast<__m256i>(lane_numbers<int32_t>() < words);
  return std::bit_cast<Vector<T>>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
#else
  Vector<T> vector{};
  std::memcpy(&vector, from, size_t{4} * words);
  return vector;
#endif
}

template <class T>
void store(T* to, Vector<T> vector, int64_t count) {
  if (count == kLanesOf<T>) return store(to, vector);
  const auto words = static_cast<int32_t>(count * sizeof(T) / 4);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1U << words) - 1, std::bit_cast<__m512>(vector));
#elif defined(__AVX2__)
  const auto mask = std::bit_cast<__m256i>(lane_numbers<int32_t>() < words);
  _mm256_maskstore_ps(reinterpret_cast<float*>(to), mask, std::bit_cast<__m256>(vector));
#else
  std::memcpy(to, &vector, size_t{4} * words);
#endif
}

// Combines a vector's lanes, half with half.
template <class T, int64_t Lanes = kLanesOf<T>, class Combine>
T fold_lanes(Vector<T, Lanes> vector, const Combine& combine) {
  if constexpr (Lanes == 2) {
    // On numbers, a maximum would be a branch that cannot be predicted.
    return combine(vector, __builtin_shufflevector(vector, vector, 1, 0))[0];
  } else {
    return [&]<size_t... Lane>(std::index_sequence<Lane...>) {
      return fold_lanes<T, Lanes / 2>(
          combine(__builtin_shufflevector(vector, vector, Lane...),
                  __builtin_shufflevector(vector, vector, (Lane + Lanes / 2)...)),
          combine);
    }(std::make_index_sequence<Lanes / 2>());
  }
}

// One instruction each. Where either is NaN, the result is `b`.
inline Floats greater_or_second(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

inline Floats less_or_second(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

// Calls `action` with the start of each vector, and for a last partial one also with its count.
template <class Action>
[[gnu::always_inline]] inline void for_each_vector(int64_t count, const Action& action) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) action(i);
  if (i < count) action(i, count - i);
}

// These work on numbers and on vectors. NaN wins, as in PyTorch.
struct Greatest {
  template <class T>
  T operator()(T a, T b) const {
    return (b > a) | (b != b) ? b : a;  // NOLINT(misc-redundant-expression)
  }
};

struct Least {
  template <class T>
  T operator()(T a, T b) const {
    return (b < a) | (b != b) ? b : a;  // NOLINT(misc-redundant-expression)
  }
};

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
