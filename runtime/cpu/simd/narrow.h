#pragma once

// Loads and stores that widen to float32 and round from it. A count of lanes may follow the others.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "runtime/cpu/simd/vector.h"
#include "runtime/graph/dtype.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {

// Calls `action` with a null pointer to float32, or to a type that widens to it.
template <class Action>
auto with_stored_type(graph::DType dtype, const Action& action) {
  switch (dtype) {
    case graph::DType::Float16: return action(static_cast<c10::Half*>(nullptr));
    case graph::DType::BFloat16: return action(static_cast<c10::BFloat16*>(nullptr));
    case graph::DType::Int8: return action(static_cast<int8_t*>(nullptr));
    default: return action(static_cast<float*>(nullptr));
  }
}

template <class Bits>
Vector<Bits, kLanes> load_bits(const void* from) {
  Vector<Bits, kLanes> bits;
  std::memcpy(&bits, from, sizeof(bits));
  return bits;
}

inline Floats widened(const float* from) { return load(from); }
inline Floats widened(const float* from, int64_t count) { return load(from, count); }

inline Floats widened(const c10::BFloat16* from) {
  const auto bits = load_bits<uint16_t>(from);
#if defined(__AVX512F__)
  const auto words = std::bit_cast<Words>(_mm512_cvtepu16_epi32(std::bit_cast<__m256i>(bits)));
#elif defined(__AVX2__)
  const auto words = std::bit_cast<Words>(_mm256_cvtepu16_epi32(std::bit_cast<__m128i>(bits)));
#else
  const auto words = __builtin_convertvector(bits, Words);
#endif
  return std::bit_cast<Floats>(words << 16);
}

inline Floats widened(const c10::Half* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(std::bit_cast<__m256i>(load_bits<uint16_t>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(std::bit_cast<__m128i>(load_bits<uint16_t>(from)));
#else
  return Floats{from[0], from[1], from[2], from[3]};
#endif
}

inline Floats widened(const int8_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(std::bit_cast<__m128i>(load_bits<int8_t>(from))));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  return __builtin_convertvector(load_bits<int8_t>(from), Floats);
#endif
}

template <class T>
Floats widened(const T* from, int64_t count) {
  if (count == kLanes) return widened(from);
  std::array<T, kLanes> padded{};
  std::copy_n(from, std::min(count, kLanes), padded.data());
  return widened(padded.data());
}

inline void store_rounded(float* to, Floats x) { store(to, x); }
inline void store_rounded(float* to, Floats x, int64_t count) { store(to, x, count); }

inline void store_rounded(c10::BFloat16* to, Floats x) {
  const auto bits = std::bit_cast<Words>(x);
  const Words nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  using Halves = Vector<uint16_t, kLanes>;
  // NOLINTNEXTLINE(misc-redundant-expression): it finds NaN.
  const auto halves = __builtin_convertvector(x == x ? nearest : splat(0x7FC0), Halves);
  std::memcpy(static_cast<void*>(to), &halves, sizeof(halves));
}

inline void store_rounded(c10::Half* to, Floats x) {
#if defined(__AVX512F__)
  const __m256i halves = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const __m128i halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const std::array<c10::Half, kLanes> halves{x[0], x[1], x[2], x[3]};
#endif
  std::memcpy(static_cast<void*>(to), &halves, sizeof(halves));
}

// For whole numbers that fit.
inline void store_rounded(int8_t* to, Floats x) {
  const auto bytes =
      __builtin_convertvector(__builtin_convertvector(x, Words), Vector<int8_t, kLanes>);
  std::memcpy(to, &bytes, sizeof(bytes));
}

template <class T>
void store_rounded(T* to, Floats x, int64_t count) {
  if (count == kLanes) return store_rounded(to, x);
  std::array<T, kLanes> padded;
  store_rounded(padded.data(), x);
  std::copy_n(padded.data(), std::min(count, kLanes), to);
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
