// Products of a quantized weight with a few tokens. A vector runs along a row of the weight, and
// its codes are widened in registers.

#include <functional>

#include "runtime/cpu/simd/blocks.h"
#include "runtime/cpu/simd/codes.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

// A chunk is the codes that one vector loads, so each lane has a word's. A token's part of a chunk
// is a vector for each position in a word, and then the sum of those. If the token is rounded, each
// lane is a group, and the part starts as in RoundedTokens: with the offsets, the scales, a word of
// the even elements and one of the odd ones. Those have twice the bits of a code.
template <int64_t Bits>
struct Chunk {
  static constexpr int64_t kPerWord = 32 / Bits;
  static constexpr int64_t kCodes = kPerWord * kLanes;
  static constexpr int64_t kWidth = kCodes + kLanes;
};

template <int64_t Bits>
void round_chunk(float* chunk) {
  constexpr int64_t kCount = Chunk<Bits>::kPerWord;
  std::array<Floats, kCount> group;
  unroll<kCount>([&](auto i) { group[i % 2 * kCount / 2 + i / 2] = load(chunk + i * kLanes); });
  if constexpr (Bits == 4) {
    with_byte_products<NibbleProducts>([&]<class Products>(Products /*kind*/) {
      round_group<Products>(group.data(), kCount, kNibbleExcess, chunk);
    });
  } else {
    // With a power of two as its scale, a group of short numbers is not rounded at all.
    const Floats peak = peak_of(group.data(), kCount);
    const auto power = std::bit_cast<Floats>(std::bit_cast<Words>(peak) & 0x7F800000);
    const Rounding round(power + 0 * peak, 1 << 13);  // the sum keeps a NaN
    store(chunk + kLanes, round.scale);
    unroll<2>([&](auto i) {
      const Words word = (round(group[2 * i]) & 0xFFFF) | round(group[2 * i + 1]) << 16;
      store(chunk + (2 + i) * kLanes, std::bit_cast<Floats>(word));
    });
  }
}

template <int64_t Bits>
void arrange_chunks(Elements token, int64_t depth, int64_t swaps, bool rounds, float* to) {
  using C = Chunk<Bits>;
  for (int64_t k = 0; k < depth; k += C::kCodes, to += C::kWidth) {
    std::array<float, C::kCodes> plain;
    const int64_t count = std::min(C::kCodes, depth - k);
    widen(token + k, count, plain.data());
    std::fill(plain.begin() + count, plain.end(), 0);
    std::array<std::array<float, kLanes>, C::kPerWord> apart;
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      unroll<C::kPerWord>([&](auto i) { apart[i][lane] = plain[lane * C::kPerWord + i]; });
    }
    Floats total{};
    for (int64_t i = 0; i < C::kPerWord; ++i) {
      store(to + (i ^ swaps) * kLanes, load(apart[i].data()));
      total += load(apart[i].data());
    }
    store(to + C::kCodes, total);
    if (rounds) round_chunk<Bits>(to);
  }
}

// For each lane, one of the first numbers at `from`. A chunk has at most kLanes / 2 blocks.
Floats pick_for_blocks(const float* from, Words blocks) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // A shuffle across the halves of a vector would take twice as long.
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(from)),
                              std::bit_cast<__m256i>(blocks));
#else
  return pick(load(from), blocks);
#endif
}

enum class Scaling : uint8_t { ByRow, ByBlock, WithZeros };

// Several rows go through the depth together, so that their sums do not wait for each other, and
// share the tokens' loads. The tokens are rounded, unless `Products` is of floats.
template <int64_t Bits, int64_t Tokens, class Products, Scaling Kind>
class FewProducts {
 public:
  FewProducts(const CodedRows& rows, const float* arranged) : rows_(rows), arranged_(arranged) {}

  [[gnu::flatten]] void run(float* sums, int64_t step) const {
    for (int64_t first = 0; first < rows_.count; first += kRows) {
      Rows rows;
      unroll<kRows>([&](auto i) { rows[i] = std::min(first + i, rows_.count - 1); });
      const Totals totals = multiply(rows);
      unroll<kRows>([&](auto i) {
        const float scale = Kind == Scaling::ByRow ? rows_.scales[rows[i]] : 1;
        unroll<Tokens>([&](auto t) {
          sums[rows[i] * step + t] = fold_lanes<float>(totals[i][t], std::plus<>()) * scale;
        });
      });
    }
  }

 private:
  using C = Chunk<Bits>;
  static constexpr int64_t kRows = CodeKernels::kFewTokens / Tokens;
  static constexpr int64_t kPrefetchedBytes = 1024;
  using Rows = std::array<int64_t, kRows>;
  using Parts = std::array<Floats, Tokens>;  // a vector for each token
  using Totals = std::array<Parts, kRows>;

  Totals multiply(const Rows& rows) const {
    const int64_t shift = rows_.block_shift;
    const int64_t depth = rows_.depth;
    const int64_t row_bytes = depth * Bits / 8;
    std::array<const uint8_t*, kRows> codes;
    std::array<const float*, kRows> scales;
    unroll<kRows>([&](auto i) {
      codes[i] = rows_.codes + rows[i] * row_bytes;
      scales[i] = rows_.scales + rows[i] * rows_.blocks;
    });
    const uint8_t* ahead = codes[0] + kRows * row_bytes + kPrefetchedBytes;
    const float* x = arranged_;
    Totals totals{};
    const auto add_chunk = [&](int64_t byte, int64_t bytes, Words blocks) TORCH_ORT_INLINE {
      unroll<(kRows * kVectorBytes + 63) / 64>(
          [&](auto line) { __builtin_prefetch(ahead + kRows * byte + 64 * line); });
      const int64_t block = byte * (8 / Bits) >> shift;
      unroll<kRows>([&](auto i) TORCH_ORT_INLINE {
        Parts parts = multiply_chunk(load_bytes(codes[i] + byte, bytes), x);
        if constexpr (Kind == Scaling::WithZeros) {
          const Floats zero = pick_for_blocks(rows_.zeros + rows[i] * rows_.blocks + block, blocks);
          unroll<Tokens>([&](auto t) { parts[t] -= zero * load(x + t * width_ + C::kCodes); });
        }
        const Floats scale =
            Kind == Scaling::ByRow ? splat(1.0F) : pick_for_blocks(scales[i] + block, blocks);
        unroll<Tokens>([&](auto t) { totals[i][t] += parts[t] * scale; });
      });
      x += C::kWidth;
    };
    const Words of_lane = lane_numbers<int32_t>() * int32_t{C::kPerWord} >> shift;
    const int64_t whole = row_bytes / kVectorBytes * kVectorBytes;
    for (int64_t byte = 0; byte < whole; byte += kVectorBytes)
      add_chunk(byte, kVectorBytes, of_lane);
    if (whole < row_bytes) {
      const Words last =
          splat(static_cast<int32_t>(rows_.blocks - 1 - (whole * (8 / Bits) >> shift)));
      add_chunk(whole, row_bytes - whole, of_lane < last ? of_lane : last);
    }
    return totals;
  }

  Parts multiply_chunk(Words codes, const float* x) const {
    if constexpr (Bits == 8 && Kind != Scaling::ByRow) codes ^= signs_;
    Parts parts;
    if constexpr (std::is_same_v<Products, FloatProducts>) {
      unroll<C::kPerWord>([&](auto i) TORCH_ORT_INLINE {
        const Floats level = levels_.at<Bits, i>(codes);
        unroll<Tokens>([&](auto t) {
          const Floats term = level * load(x + t * width_ + i * kLanes);
          parts[t] = i == 0 ? term : parts[t] + term;
        });
      });
    } else {
      unroll<Tokens>([&](auto t) { parts[t] = multiply_rounded(codes, x + t * width_); });
    }
    return parts;
  }

  static Floats multiply_rounded(Words codes, const float* token) {
    Words sums = Bits == 4 ? load_bytes(token) : Words{};
    unroll<2>([&](auto i) {
      const Words part = Bits == 4 ? codes >> 4 * i & 0x0F0F0F0F : Products::part_of_b(codes, i);
      sums = Products::add(sums, part, load_bytes(token + (2 + i) * kLanes));
    });
    return __builtin_convertvector(Products::total(sums), Floats) * load(token + kLanes);
  }

  const CodedRows rows_;
  const float* arranged_;
  const int64_t width_ = arranged_width(rows_.depth);
  const Levels levels_{*rows_.format};
  const int32_t signs_ = rows_.format->is_signed ? 0 : static_cast<int32_t>(0x80808080);
};

template <int64_t Bits, class Products>
void multiply_with(const CodedRows& rows, const float* arranged, int64_t tokens, float* sums,
                   int64_t step) {
  unroll<CodeKernels::kFewTokens>([&](auto i) {
    constexpr int64_t kTokens = decltype(i)::value + 1;
    if (tokens != kTokens) return;
    if (rows.zeros != nullptr) {
      return FewProducts<Bits, kTokens, Products, Scaling::WithZeros>(rows, arranged)
          .run(sums, step);
    }
    if constexpr (Bits == 8) {
      if (rows.format->is_signed && rows.blocks == 1) {
        return FewProducts<Bits, kTokens, Products, Scaling::ByRow>(rows, arranged).run(sums, step);
      }
    }
    FewProducts<Bits, kTokens, Products, Scaling::ByBlock>(rows, arranged).run(sums, step);
  });
}

}  // namespace

int64_t arranged_width(int64_t depth) {
  return (depth / Chunk<4>::kCodes + 1) * 2 * Chunk<8>::kWidth;
}

void arrange(const graph::CodeFormat& format, Elements token, int64_t depth, bool rounds,
             float* to) {
  format.bits == 4 ? arrange_chunks<4>(token, depth, format.is_high_first, rounds, to)
                   : arrange_chunks<8>(token, depth, 0, rounds, to);
}

void multiply_few(const CodedRows& rows, const float* arranged, int64_t tokens, bool are_rounded,
                  float* sums, int64_t step) {
  if (rows.format->bits == 8) {
    (are_rounded ? multiply_with<8, WidenedProducts>
                 : multiply_with<8, FloatProducts>)(rows, arranged, tokens, sums, step);
  } else if (are_rounded) {
    with_byte_products<NibbleProducts>([&]<class Products>(Products /*kind*/) {
      multiply_with<4, Products>(rows, arranged, tokens, sums, step);
    });
  } else {
    multiply_with<4, FloatProducts>(rows, arranged, tokens, sums, step);
  }
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
