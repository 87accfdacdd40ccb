#pragma once

// Vectors whose 32-bit words hold several narrow elements, and the instructions that multiply
// those. The newest are in assembly, so that one copy of the kernels serves processors with and
// without them.

#ifdef __SSE2__
#include <emmintrin.h>
#endif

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
#elif defined(__AVX2__)
  if constexpr (sizeof(Lane) == 2) {
    return std::bit_cast<Vector<Lane>>(_mm256_cvtepu8_epi16(std::bit_cast<__m128i>(narrow)));
  } else if constexpr (sizeof(T) == 2) {
    return std::bit_cast<Vector<Lane>>(_mm256_cvtepu16_epi32(std::bit_cast<__m128i>(narrow)));
  } else {
    return std::bit_cast<Vector<Lane>>(_mm256_cvtepu8_epi32(_mm_loadu_si64(&narrow)));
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

// Each half's upper byte, as a signed number.
inline Halves upper_byte(Halves x) {
  return std::bit_cast<Halves>(std::bit_cast<Vector<int16_t>>(x) >> 8);
}

// The sum of the two products of signed halves in each word.
inline Words multiply_halves(Words a, Words b) {
#if defined(__AVX512F__)
  return std::bit_cast<Words>(
      _mm512_madd_epi16(std::bit_cast<__m512i>(a), std::bit_cast<__m512i>(b)));
#elif defined(__AVX2__)
  return std::bit_cast<Words>(
      _mm256_madd_epi16(std::bit_cast<__m256i>(a), std::bit_cast<__m256i>(b)));
#elif defined(__SSE2__)
  return std::bit_cast<Words>(_mm_madd_epi16(std::bit_cast<__m128i>(a), std::bit_cast<__m128i>(b)));
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// The sum of the two products of unsigned and signed bytes in each half, if that fits.
inline Halves multiply_bytes(Words a, Words b) {
#if defined(__AVX512F__)
  return std::bit_cast<Halves>(
      _mm512_maddubs_epi16(std::bit_cast<__m512i>(a), std::bit_cast<__m512i>(b)));
#elif defined(__AVX2__)
  return std::bit_cast<Halves>(
      _mm256_maddubs_epi16(std::bit_cast<__m256i>(a), std::bit_cast<__m256i>(b)));
#else
  const auto left = std::bit_cast<Halves>(a);
  const auto right = std::bit_cast<Halves>(b);
  return (left & 0xFF) * upper_byte(right << 8) + (left >> 8) * upper_byte(right);
#endif
}

// Keeps the compiler from regrouping a chain of integer sums, which would spill its terms.
inline Words in_order(Words sums) {
#ifdef __AVX2__
  asm("" : "+v"(sums));
#endif
  return sums;
}

// Each kind of arithmetic has an add(), which adds to `sums` the products within each word of `a`
// and `b`. These are the defaults for its other members.
struct WholeWords {
  // A kind may take each word in several parts, with one add() for each.
  static constexpr int64_t kParts = 1;
  static Words part_of_a(Words a, int64_t /*part*/) { return a; }
  static Words part_of_b(Words b, int64_t /*part*/) { return b; }
  // For integers: the negative of some sums, and the one number that each word of them stands for.
  static Words negative(Words sums) { return -sums; }
  static Words total(Words sums) { return sums; }
};

struct FloatProducts : WholeWords {
  using Element = float;
  using Sums = Floats;
  static Sums add(Sums sums, Words a, Words b) {
    return sums + std::bit_cast<Floats>(a) * std::bit_cast<Floats>(b);
  }
};

struct PairProducts : WholeWords {
  using Element = uint16_t;
  using Sums = Floats;
  static Sums add(Sums sums, [[maybe_unused]] Words a, [[maybe_unused]] Words b) {
#ifdef __AVX512F__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#endif
    return sums;
  }
};

// With VNNI. The bytes of `a` are unsigned, and those of `b` signed.
struct QuadProducts : WholeWords {
  using Element = uint8_t;
  using Sums = Words;
  static Sums add(Sums sums, [[maybe_unused]] Words a, [[maybe_unused]] Words b) {
#ifdef __AVX512F__
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#endif
    return sums;
  }
};

// The same sums without VNNI, where the instruction for bytes would saturate. The even bytes are
// widened to 16 bits and multiplied, and then the odd ones.
struct WidenedProducts : WholeWords {
  using Element = uint8_t;
  using Sums = Words;
  static constexpr int64_t kParts = 2;
  static Words part_of_a(Words a, int64_t part) { return a >> 8 * part & 0x00FF00FF; }
  static Words part_of_b(Words b, int64_t part) {
    return std::bit_cast<Words>(upper_byte(std::bit_cast<Halves>(b) << (8 - 8 * part)));
  }
  static Sums add(Sums sums, Words a, Words b) { return in_order(sums + multiply_halves(a, b)); }
};

// Twice as fast as those, where the bytes of `a` are less than 16. A word holds two sums of 16
// bits, which may wrap around on the way to a result that fits.
struct NibbleProducts : WholeWords {
  using Element = uint8_t;
  using Sums = Words;
  static Sums add(Sums sums, Words a, Words b) {
    return in_order(std::bit_cast<Words>(std::bit_cast<Halves>(sums) + multiply_bytes(a, b)));
  }
  static Words negative(Words sums) { return std::bit_cast<Words>(-std::bit_cast<Halves>(sums)); }
  static Words total(Words sums) { return multiply_halves(sums, splat(0x00010001)); }
};

// Calls `action` with VNNI's products if this processor has them, and else with `Otherwise`.
template <class Otherwise, class Action>
void with_byte_products(const Action& action) {
  if constexpr (kMayHaveDotProducts) {
    if (has_vnni()) return action(QuadProducts());
  }
  action(Otherwise());
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
