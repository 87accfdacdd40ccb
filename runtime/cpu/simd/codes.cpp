// Quantized weights, as floats.

#include "runtime/cpu/simd/codes.h"

#include <functional>

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

// Only the lowest bits of an index count.
Floats pick(Floats from, Words indices) {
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

void widen(Elements from, int64_t count, float* to) {
  with_stored_type(from.dtype, [&]<class T>(T* /*null*/) {
    const auto* source = static_cast<const T*>(from.address);
    for_each_vector(count, [&](int64_t i, auto... lanes) {
      store(to + i, widened(source + i, lanes...), lanes...);
    });
  });
}

// A chunk is the codes that one vector loads, so each lane has a word's. A token's part of a chunk
// is a vector for each position in a word, and then the sum of those. If the token is rounded, each
// lane is a group, whose even elements fill the first word and whose odd ones the second.
template <int64_t Bits>
struct Chunk {
  static constexpr int64_t kPerWord = 32 / Bits;
  static constexpr int64_t kCodes = kPerWord * kLanes;
  static constexpr int64_t kWidth = kCodes + kLanes;
};

int64_t arranged_width(int64_t depth) {
  return (depth / Chunk<4>::kCodes + 1) * 2 * Chunk<8>::kWidth;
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
    if (!rounds) continue;
    std::array<Floats, C::kPerWord> group;
    unroll<C::kPerWord>(
        [&](auto i) { group[i % 2 * C::kPerWord / 2 + i / 2] = load(to + i * kLanes); });
    round_group(group.data(), C::kPerWord, to);
  }
}

void arrange(const graph::CodeFormat& format, Elements token, int64_t depth, bool rounds,
             float* to) {
  format.bits == 4 ? arrange_chunks<4>(token, depth, format.is_high_first, rounds, to)
                   : arrange_chunks<8>(token, depth, 0, false, to);
}

// A chunk of 4-bit integers times a rounded token. The codes have 8 added, and not 128.
template <class Products>
Floats multiply_nibbles(Words codes, const float* token) {
  Words sums = load_bytes(token) >> 4;
  sums = Products::add(sums, codes & 0x0F0F0F0F, load_bytes(token + 2 * kLanes));
  sums = Products::add(sums, codes >> 4 & 0x0F0F0F0F, load_bytes(token + 3 * kLanes));
  return __builtin_convertvector(sums, Floats) * load(token + kLanes);
}

// It goes through the codes in the order of memory, and its work for each is less than reading it.
template <int64_t Bits, int64_t Tokens, class Products = FloatProducts>
[[gnu::flatten]] void multiply_rows(const CodedRows& rows, const float* arranged, float* sums,
                                    int64_t step) {
  using C = Chunk<Bits>;
  constexpr int64_t kPrefetchedBytes = 2048;
  const Levels levels(*rows.format);
  const int32_t signs = Bits == 8 && !rows.format->is_signed ? static_cast<int32_t>(0x80808080) : 0;
  const int64_t width = arranged_width(rows.depth);
  const int64_t depth = rows.depth;
  const int64_t shift = rows.block_shift;
  const Words block_of_lane = lane_numbers<int32_t>() * int32_t{C::kPerWord} >> shift;
  const int64_t whole = depth / C::kCodes * C::kCodes;
  const Words last_block = splat(static_cast<int32_t>(rows.blocks - 1 - (whole >> shift)));
  const Words block_of_last_lanes = block_of_lane < last_block ? block_of_lane : last_block;
  for (int64_t row = 0; row < rows.count; ++row) {
    const uint8_t* codes = rows.codes + row * rows.row_bytes();
    const float* scales = rows.scales + row * rows.blocks;
    const float* zeros = rows.zeros != nullptr ? rows.zeros + row * rows.blocks : nullptr;
    const float* x = arranged;
    std::array<Floats, Tokens> totals{};
    const auto add_chunk = [&](int64_t k, int64_t bytes, Words blocks) {
      __builtin_prefetch(codes + kPrefetchedBytes);
      const Words words = load_bytes(codes, bytes) ^ signs;
      std::array<Floats, Tokens> parts;
      constexpr bool kRounds = !std::is_same_v<Products, FloatProducts>;
      if constexpr (kRounds) {
        unroll<Tokens>(
            [&](auto t) { parts[t] = multiply_nibbles<Products>(words, x + t * width); });
      }
      unroll<kRounds ? 0 : C::kPerWord>([&](auto i) {
        const Floats level = levels.at<Bits, i>(words);
        unroll<Tokens>([&](auto t) {
          const Floats term = level * load(x + t * width + i * kLanes);
          parts[t] = i == 0 ? term : parts[t] + term;
        });
      });
      if (zeros != nullptr) {
        const Floats zero = pick(load(zeros + (k >> shift)), blocks);
        unroll<Tokens>([&](auto t) { parts[t] -= zero * load(x + t * width + C::kCodes); });
      }
      const Floats scale = pick(load(scales + (k >> shift)), blocks);
      unroll<Tokens>([&](auto t) { totals[t] += parts[t] * scale; });
      codes += kVectorBytes;
      x += C::kWidth;
    };
    for (int64_t k = 0; k < whole; k += C::kCodes) add_chunk(k, kVectorBytes, block_of_lane);
    if (whole < depth) add_chunk(whole, (depth - whole) * Bits / 8, block_of_last_lanes);
    unroll<Tokens>(
        [&](auto t) { sums[row * step + t] = fold_lanes<float>(totals[t], std::plus<>()); });
  }
}

void multiply_few(const CodedRows& rows, const float* arranged, int64_t tokens, bool are_rounded,
                  float* sums, int64_t step) {
  unroll<CodeKernels::kFewTokens>([&](auto i) {
    constexpr int64_t kTokens = decltype(i)::value + 1;
    if (tokens != kTokens) return;
    if (rows.format->bits == 8) return multiply_rows<8, kTokens>(rows, arranged, sums, step);
    if (!are_rounded) return multiply_rows<4, kTokens>(rows, arranged, sums, step);
    with_quad_products([&]<class Products>(Products /*kind*/) {
      multiply_rows<4, kTokens, Products>(rows, arranged, sums, step);
    });
  });
}

void dequantize(const CodedRows& rows, int64_t first, int64_t count, float* to, int64_t step) {
  constexpr int64_t kPiece = 1024;
  const Levels levels(*rows.format);
  const bool has_nibbles = rows.format->bits == 4;
  std::array<uint8_t, kPiece> bytes;
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t k = 0; k < count; k += kLanes) {
      if (k % kPiece == 0) unpack(rows, row, first + k, std::min(kPiece, count - k), bytes.data());
      const Words codes = zero_extended<int32_t>(&bytes[k % kPiece], kLanes);
      Floats level = has_nibbles ? levels.of_lowest_bits(codes - kNibbleOffset)
                                 : __builtin_convertvector(codes - 128, Floats);
      const int64_t block = row * rows.blocks + ((first + k) >> rows.block_shift);
      if (rows.zeros != nullptr) level -= rows.zeros[block];
      store(to + row * step + k, level * rows.scales[block]);
    }
  }
}

}  // namespace

CodeKernels code_kernels() {
  return {widen, arranged_width, arrange, multiply_few, multiply_rounded, round_tokens, dequantize};
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
