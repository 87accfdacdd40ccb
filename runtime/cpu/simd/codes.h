#pragma once

#include "runtime/cpu/simd/simd.h"
#include "runtime/cpu/simd/words.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {

// `values` has a vector for each element of a group, and each lane is a group of its own. It writes
// the vectors that RoundedTokens has for a group.
inline void round_group(const Floats* values, int64_t group, float* to) {
  // As integers, the magnitudes of floats are in order, and NaN is the greatest.
  Words peak{};
  for (int64_t k = 0; k < group; ++k) {
    const Words magnitude = std::bit_cast<Words>(values[k]) & INT32_MAX;
    peak = magnitude > peak ? magnitude : peak;
  }
  const auto greatest = std::bit_cast<Floats>(peak);
  const Floats factor = greatest > 1e-36F ? 127 / greatest : Floats{};
  // A sum with this has the nearest integer in its lowest bits.
  constexpr float kRounder = 3 << 22;
  Words total{};
  for (int64_t k = 0; k < group; k += 4) {
    Words word{};
    unroll<4>([&](auto i) {
      const auto bits = std::bit_cast<Words>(values[k + i] * factor + kRounder);
      word |= (bits & 0xFF) << 8 * i;
      total += bits;
    });
    store(to + (2 + k / 4) * kLanes, std::bit_cast<Floats>(word));
  }
  total -= std::bit_cast<int32_t>(kRounder) * static_cast<int32_t>(group);
  store(to, std::bit_cast<Floats>(total * -128));  // since the weights have 128 added
  store(to + kLanes, greatest * (1.0F / 127));
}

// What unpack() adds to a code of 4 bits.
inline constexpr int32_t kNibbleOffset = 128 - 8;

// A byte for each of some codes of a row: its level plus 128, if the levels are integers. It writes
// whole vectors.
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
    store(to + i, std::bit_cast<Bytes>((apart & 0x0F0F) + kNibbleOffset * 0x0101));
  }
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
