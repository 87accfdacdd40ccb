// Products of quantized weights with tokens that are rounded to int8. A vector runs along the
// tokens, so the weight is read in its own order, and needs no packed copy.

#include "runtime/cpu/simd/codes.h"
#include "runtime/cpu/simd/transpose.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

constexpr int64_t kMostGroup = 128;
constexpr int64_t kStripRows = 12;
constexpr int64_t kStripDepth = 1536;
constexpr int64_t kStripStep = kStripDepth + 64;
constexpr int64_t kStripGroups = kStripDepth / 16;

template <class T>
[[gnu::flatten]] void round_all(const T* from, int64_t token_step, const RoundedTokens& tokens) {
  std::array<Square, kMostGroup / kLanes> squares;
  float* to = tokens.data;
  for (int64_t first = 0; first < tokens.depth; first += tokens.group) {
    for (int64_t k = 0; k < tokens.group; k += kLanes) {
      const int64_t count = std::clamp<int64_t>(tokens.depth - first - k, 0, kLanes);
      Square square;
      // Past the last token, that one is repeated.
      const auto start = [&](int64_t i) {
        return from + std::min(i, tokens.count - 1) * token_step + first + k;
      };
      if (count == kLanes) {
        unroll<kLanes>([&](auto i) { square[i] = widened(start(i)); });
      } else {
        for (int64_t i = 0; i < kLanes; ++i) square[i] = widened(start(i), count);
      }
      transpose(square);
      squares[k / kLanes] = square;
    }
    round_group(reinterpret_cast<const Floats*>(squares.data()), tokens.group, to);
    to += (2 + tokens.group / 4) * kLanes;
  }
}

// Some rows of the weight, over a part of the depth, as bytes.
struct Unpacked {
  void fill(const CodedRows& rows, int64_t first_row, int64_t first, int64_t group) {
    const int64_t count = std::min(kStripDepth, rows.depth - first);
    groups = (count + group - 1) / group;
    for (int64_t i = 0; i < kStripRows; ++i) {
      const int64_t row = std::min(first_row + i, rows.count - 1);
      unpack(rows, row, first, count, bytes[i].data());
      const int64_t first_block = row * rows.blocks;
      for (int64_t g = 0; g < (rows.blocks == 1 ? 1 : groups); ++g) {
        scales[i][g] = rows.scales[first_block + ((first + g * group) >> rows.block_shift)];
      }
      for (int64_t k = 0; rows.zeros != nullptr && k < count; k += 16) {
        const auto zero =
            static_cast<int8_t>(rows.zeros[first_block + ((first + k) >> rows.block_shift)]);
        for (int64_t j = 0; j < 16; ++j) bytes[i][k + j] -= zero;
      }
    }
    upcoming = rows.codes + (first_row + kStripRows) * rows.row_bytes() +
               kStripRows * first * rows.format->bits / 8;
    bytes_of_group = group * rows.format->bits / 8;
  }

  alignas(64) std::array<std::array<uint8_t, kStripStep>, kStripRows> bytes;
  std::array<std::array<float, kStripGroups>, kStripRows> scales;
  int64_t groups;
  const uint8_t* upcoming;  // the codes to prefetch meanwhile
  int64_t bytes_of_group;   // in a row of those
};

struct Block {
  const Unpacked& weights;
  int64_t row;  // among those
  int64_t rows;
  const float* tokens;
  int64_t vector_step;
  int64_t words;  // of a group
  float* sums;
  int64_t step;
  bool adds;
};

// Each group is summed in integers, and then scaled.
template <class Products, int64_t Rows, int64_t Vectors, bool HasOneScale>
[[gnu::flatten, gnu::noinline]] void multiply_block(const Block& block) {
  std::array<std::array<Floats, Vectors>, Rows> totals{};
  const Unpacked& weights = block.weights;
  const uint8_t* a = weights.bytes[block.row].data();
  const float* b = block.tokens;
  const int64_t vector_step = block.vector_step;
  const uint8_t* ahead = weights.upcoming + block.row * weights.groups * weights.bytes_of_group;
  const int64_t bytes_ahead = Rows * 4 * 4 * weights.bytes_of_group / (4 * block.words);
  for (int64_t group = 0; group < weights.groups; ++group) {
    std::array<std::array<Words, Vectors>, Rows> sums;
    unroll<Vectors>([&](auto v) {
      unroll<Rows>([&](auto i) { sums[i][v] = load_bytes(b + v * vector_step); });
    });
    const float* token_scales = b + kLanes;
    b += 2 * kLanes;
    for (int64_t word = 0; word < block.words;
         word += 4, a += 16, b += 4 * kLanes, ahead += bytes_ahead) {
      unroll<(Rows + 3) / 4>([&](auto line) { __builtin_prefetch(ahead + 64 * line, 0, 2); });
      unroll<4>([&](auto k) {
        std::array<Words, Vectors> factors;
        unroll<Vectors>([&](auto v) { factors[v] = load_bytes(b + v * vector_step + k * kLanes); });
        unroll<Rows>([&](auto i) {
          const Words four = splat_word(a + i * kStripStep + 4 * k);
          unroll<Vectors>(
              [&](auto v) { sums[i][v] = Products::add(sums[i][v], four, factors[v]); });
        });
      });
    }
    unroll<Rows>([&](auto i) {
      unroll<Vectors>([&](auto v) {
        Floats scale = load(token_scales + v * vector_step);
        if constexpr (!HasOneScale) scale *= weights.scales[block.row + i][group];
        totals[i][v] += __builtin_convertvector(sums[i][v], Floats) * scale;
      });
    });
  }
  unroll<Rows>([&](auto i) {
    if (i >= block.rows) return;
    unroll<Vectors>([&](auto v) {
      float* to = block.sums + i * block.step + v * kLanes;
      const Floats total =
          HasOneScale ? totals[i][v] * weights.scales[block.row + i][0] : totals[i][v];
      store(to, block.adds ? total + load(to) : total);
    });
  });
}

// The integers and their floats take three quarters of the registers.
template <class Products, bool HasOneScale>
void multiply_all(const CodedRows& rows, const RoundedTokens& tokens, float* sums, int64_t step) {
  constexpr int64_t kSums = kVectorBytes == 64 ? 12 : 6;
  const int64_t words = tokens.group / 4;
  const int64_t width = tokens.width();
  Unpacked weights;
  for (int64_t row = 0; row < rows.count; row += kStripRows) {
    for (int64_t first = 0; first < rows.depth; first += kStripDepth) {
      weights.fill(rows, row, first, tokens.group);
      const float* data = tokens.data + first / tokens.group * (2 + words) * kLanes;
      for (int64_t token = 0; token < tokens.count; token += 2 * kLanes) {
        const bool has_two = tokens.count - token > kLanes;
        for (int64_t i = 0; i < std::min(kStripRows, rows.count - row);
             i += has_two ? kSums / 2 : kSums) {
          const Block block{weights,
                            i,
                            rows.count - row - i,
                            data + token * width,
                            kLanes * width,
                            words,
                            sums + (row + i) * step + token,
                            step,
                            first != 0};
          has_two ? multiply_block<Products, kSums / 2, 2, HasOneScale>(block)
                  : multiply_block<Products, kSums, 1, HasOneScale>(block);
        }
      }
    }
  }
}

}  // namespace

void round_tokens(Elements from, int64_t token_step, const RoundedTokens& to) {
  with_stored_type(from.dtype, [&]<class T>(T* /*null*/) {
    round_all(static_cast<const T*>(from.address), token_step, to);
  });
}

void multiply_rounded(const CodedRows& rows, const RoundedTokens& tokens, float* sums,
                      int64_t step) {
  with_quad_products([&]<class Products>(Products /*kind*/) {
    (rows.blocks == 1 ? multiply_all<Products, true> : multiply_all<Products, false>)(rows, tokens,
                                                                                      sums, step);
  });
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
