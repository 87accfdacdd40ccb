#pragma once

#include "runtime/cpu/simd/simd.h"
#include "runtime/cpu/simd/words.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {

// Only the lowest bits of an index count.
inline Floats pick(Floats from, Words indices) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps(std::bit_cast<__m512i>(indices), from);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(from, std::bit_cast<__m256i>(indices));
#else
  return Floats{from[indices[0] & 3], from[indices[1] & 3], from[indices[2] & 3],
                from[indices[3] & 3]};
#endif
}

// The levels that codes stand for.
class Levels {
 public:
  explicit Levels(const graph::CodeFormat& format)
      : table_(format.levels.data()), low_(load(table_)), high_(load(table_ + 16 - kLanes)) {}

  Floats of_lowest_bits(Words codes) const {
    if constexpr (kLanes == 16) return pick(low_, codes);
    if constexpr (kLanes == 8) return codes << 28 < 0 ? pick(high_, codes) : pick(low_, codes);
    Floats levels;
    for (int64_t lane = 0; lane < kLanes; ++lane) levels[lane] = table_[codes[lane] & 15];
    return levels;
  }

  // Of the code at a position in each word. One of 8 bits is signed.
  template <int64_t Bits, int64_t Position>
  Floats at(Words words) const {
    if constexpr (Bits == 4) {
      return of_lowest_bits(words >> 4 * Position);
    } else {
      return __builtin_convertvector(signed_byte<Position>(words), Floats);
    }
  }

 private:
  const float* table_;
  Floats low_;
  Floats high_;
};

// The greatest magnitude in each lane of some vectors, or NaN.
inline Floats peak_of(const Floats* values, int64_t count) {
  // As integers, the magnitudes of floats are in order, and NaN is the greatest.
  Words peak{};
  for (int64_t k = 0; k < count; ++k) {
    const Words magnitude = std::bit_cast<Words>(values[k]) & INT32_MAX;
    peak = magnitude > peak ? magnitude : peak;
  }
  return std::bit_cast<Floats>(peak);
}

// Rounds floats to multiples of a scale, of which `steps` make up `unit`.
class Rounding {
 public:
  Rounding(Floats unit, float steps)
      : scale(unit * (1 / steps)), factor_(unit > steps * 1e-38F ? steps / unit : Floats{}) {}

  // The nearest integer is in the lowest bits.
  Words operator()(Floats x) const {
    constexpr float kRounder = 3 << 22;
    return std::bit_cast<Words>(x * factor_ + kRounder);
  }

  Floats scale;

 private:
  Floats factor_;
};

// `values` has a vector for each element of a group, and each lane is a group of its own. It writes
// the vectors that RoundedTokens has for a group, for weights that have `excess` added.
template <class Products>
void round_group(const Floats* values, int64_t group, uint8_t excess, float* to) {
  const Rounding round(peak_of(values, group), INT8_MAX);
  const auto excesses = std::bit_cast<Words>(splat(excess));
  Words surplus{};
  for (int64_t k = 0; k < group; k += 4) {
    Words word{};
    unroll<4>([&](auto i) { word |= (round(values[k + i]) & 0xFF) << 8 * i; });
    unroll<Products::kParts>([&](auto part) {
      surplus = Products::add(surplus, Products::part_of_a(excesses, part),
                              Products::part_of_b(word, part));
    });
    store(to + (2 + k / 4) * kLanes, std::bit_cast<Floats>(word));
  }
  store(to, std::bit_cast<Floats>(Products::negative(surplus)));
  store(to + kLanes, round.scale);
}

// By how much an unpacked code exceeds its level, if the levels are integers.
inline constexpr uint8_t kNibbleExcess = 8;
inline constexpr uint8_t kByteExcess = 128;

// An unsigned byte for each of some codes of a row. It writes whole vectors.
inline void unpack(const CodedRows& rows, int64_t row, int64_t first, int64_t count, uint8_t* to) {
  const graph::CodeFormat& format = *rows.format;
  const uint8_t* from = rows.codes + row * rows.row_bytes() + first * format.bits / 8;
  if (format.bits == 8) {
    const int32_t signs = format.is_signed ? static_cast<int32_t>(0x80808080) : 0;
    for (int64_t i = 0; i < count; i += kVectorBytes) {
      store(to + i, std::bit_cast<Bytes>(load_bytes(from + i, count - i) ^ signs));
    }
    return;
  }
  const bool is_high_first = format.is_high_first;
  for (int64_t i = 0; i < count; i += kVectorBytes) {
    const Halves both = zero_extended<uint16_t>(from + i / 2, (count - i + 1) / 2);
    const Halves apart = is_high_first ? both >> 4 | both << 8 : both | both << 4;
    store(to + i, std::bit_cast<Bytes>(apart & 0x0F0F));
  }
}

void widen(Elements from, int64_t count, float* to);
int64_t arranged_width(int64_t depth);
void arrange(const graph::CodeFormat& format, Elements token, int64_t depth, bool rounds,
             float* to);
void multiply_few(const CodedRows& rows, const float* arranged, int64_t tokens, bool are_rounded,
                  float* sums, int64_t step);

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
