#pragma once

// Transposes a square of vectors in the registers.

#include "runtime/cpu/simd/narrow.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {

// In each group of four lanes, alternates those of one half of `a` with those of `b`.
template <size_t First>
Floats interleave(Floats a, Floats b) {
  return [&]<size_t... Lane>(std::index_sequence<Lane...>) {
    return __builtin_shufflevector(a, b,
                                   (Lane / 4 * 4 + First + Lane % 4 / 2 + Lane % 2 * kLanes)...);
  }(std::make_index_sequence<kLanes>());
}

// Every other block of lanes, from `a` and `b` in turn.
template <size_t Block, size_t First>
Floats alternate(Floats a, Floats b) {
  return [&]<size_t... Lane>(std::index_sequence<Lane...>) {
    return __builtin_shufflevector(a, b, ((Lane & ~Block) + First + Lane / Block % 2 * kLanes)...);
  }(std::make_index_sequence<kLanes>());
}

using Square = std::array<Floats, kLanes>;

// First the blocks of 4 by 4, since moves within four lanes are the cheapest.
inline void transpose(Square& square) {
  unroll<2>([&](auto /*round*/) {
    const Square earlier = square;
    unroll<kLanes / 2>([&](auto pair) {
      const int64_t i = pair / 2 * 4 + pair % 2;
      square[2 * pair] = interleave<0>(earlier[i], earlier[i + 2]);
      square[2 * pair + 1] = interleave<2>(earlier[i], earlier[i + 2]);
    });
  });
  unroll<std::bit_width(uint64_t{kLanes}) - 3>([&](auto round) {
    constexpr size_t kBlock = 4 << round;
    const Square earlier = square;
    unroll<kLanes>([&](auto i) {
      square[i] = alternate < kBlock, i & kBlock > (earlier[i & ~kBlock], earlier[i | kBlock]);
    });
  });
}

// to(j)[i] = from(i)[j], for at most kLanes of each.
template <class From, class To>
[[gnu::flatten]] void transpose(const From& from, const To& to, int64_t rows, int64_t columns) {
  Square square;
  if (rows == kLanes && columns == kLanes) {
    unroll<kLanes>([&](auto i) { square[i] = widened(from(i)); });
    transpose(square);
    unroll<kLanes>([&](auto j) { store_rounded(to(j), square[j]); });
    return;
  }
  Square partial{};
  for (int64_t i = 0; i < rows; ++i) partial[i] = widened(from(i), columns);
  transpose(partial);
  for (int64_t j = 0; j < columns; ++j) store_rounded(to(j), partial[j], rows);
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
