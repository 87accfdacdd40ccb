#pragma once

// Vectors whose 32-bit words hold several narrow elements, and the instructions that multiply
// those. The newest are in assembly, so that one copy of the kernels serves processors with and
// without them.

#include "runtime/cpu/simd/narrow.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {

using Bytes = Vector<uint8_t>;
using Halves = Vector<uint16_t>;
using UnsignedWords = Vector<uint32_t>;

#ifdef __AVX512F__
inline bool has_pairs() { return __builtin_cpu_supports("avx512bf16"); }
inline bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }
inline constexpr bool kMayHaveDotProducts = true;
#else
inline bool has_pairs() { return false; }
inline bool has_vnni() { return false; }
inline constexpr bool kMayHaveDotProducts = false;
#endif

inline Words splat_word(const void* from) {
  int32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return splat(word);
}

// Only the first `count` bytes are touched. The others are loaded as zeros.
inline Words load_bytes(const void* from, int64_t count = kVectorBytes) {
  if (count >= kVectorBytes) return load(static_cast<const int32_t*>(from));
#ifdef __AVX512F__
  return std::bit_cast<Words>(_mm512_maskz_loadu_epi8((uint64_t{1} << count) - 1, from));
#else
  Words words{};
  std::memcpy(&words, from, count);
  return words;
#endif
}

// Each of the first `count` elements, or of as many as fit, in a lane of its own that is wider.
template <class Lane, class T>
Vector<Lane> zero_extended(const T* from, int64_t count) {
  using Narrow = Vector<T, kLanesOf<Lane>>;
  Narrow narrow;
  if (count >= kLanesOf<Lane>) {
    std::memcpy(&narrow, from, sizeof(narrow));
  } else {
    const Words loaded = load_bytes(from, count * static_cast<int64_t>(sizeof(T)));
    std::memcpy(&narrow, &loaded, sizeof(narrow));
  }
  // GCC would convert each half of the vector on its own.
#ifdef __AVX512F__
  if constexpr (sizeof(Lane) == 2) {
    return std::bit_cast<Vector<Lane>>(_mm512_cvtepu8_epi16(std::bit_cast<__m256i>(narrow)));
  } else if constexpr (sizeof(T) == 2) {
    return std::bit_cast<Vector<Lane>>(_mm512_cvtepu16_epi32(std::bit_cast<__m256i>(narrow)));
  } else {
    return std::bit_cast<Vector<Lane>>(_mm512_cvtepu8_epi32(std::bit_cast<__m128i>(narrow)));
  }
#else
  return __builtin_convertvector(narrow, Vector<Lane>);
#endif
}

// The byte at a position in each word, as a signed number.
template <int64_t Position>
Words signed_byte(Words words) {
  return std::bit_cast<Words>(std::bit_cast<UnsignedWords>(words) << (24 - 8 * Position)) >> 24;
}

// Each kind of arithmetic adds to `sums` the products within each word of `a` and `b`.
struct FloatProducts {
  using Element = float;
  using Sums = Floats;
  static Sums add(Sums sums, Words a, Words b) {
    return sums + std::bit_cast<Floats>(a) * std::bit_cast<Floats>(b);
  }
};

struct PairProducts {
  using Element = uint16_t;
  using Sums = Floats;
  static Sums add(Sums sums, [[maybe_unused]] Words a, [[maybe_unused]] Words b) {
#ifdef __AVX512F__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#endif
    return sums;
  }
};

// The bytes of `a` are unsigned, and those of `b` signed. Without VNNI they are widened first,
// since the older instruction for bytes saturates.
template <bool HasVnni>
struct QuadProducts {
  using Element = uint8_t;
  using Sums = Words;
  static Sums add(Sums sums, Words a, Words b) {
#ifdef __AVX512F__
    if constexpr (HasVnni) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
      return sums;
    }
#endif
    const auto left = std::bit_cast<Halves>(a);
    const auto right = std::bit_cast<Halves>(b);
    return sums + add_pairs(left & 0xFF, high_byte(right << 8)) +
           add_pairs(left >> 8, high_byte(right));
  }

 private:
  static Halves high_byte(Halves x) {
    return std::bit_cast<Halves>(std::bit_cast<Vector<int16_t>>(x) >> 8);
  }

  static Words add_pairs(Halves a, Halves b) {
#if defined(__AVX512F__)
    return std::bit_cast<Words>(
        _mm512_madd_epi16(std::bit_cast<__m512i>(a), std::bit_cast<__m512i>(b)));
#elif defined(__AVX2__)
    return std::bit_cast<Words>(
        _mm256_madd_epi16(std::bit_cast<__m256i>(a), std::bit_cast<__m256i>(b)));
#else
    // The product of two bytes fits a signed half.
    const auto both = std::bit_cast<UnsignedWords>(a * b);
    return (std::bit_cast<Words>(both << 16) >> 16) + (std::bit_cast<Words>(both) >> 16);
#endif
  }
};

// Calls `action` with the best products of bytes that this processor has.
template <class Action>
void with_quad_products(const Action& action) {
  if constexpr (kMayHaveDotProducts) {
    if (has_vnni()) return action(QuadProducts<true>());
  }
  action(QuadProducts<false>());
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
