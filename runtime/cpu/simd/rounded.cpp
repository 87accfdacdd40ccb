// Products of quantized weights with tokens that are rounded to int8. A vector runs along the
// tokens, so the weight is read in its own order, and needs no packed copy.

#include "runtime/cpu/simd/blocks.h"
#include "runtime/cpu/simd/codes.h"
#include "runtime/cpu/simd/transpose.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

constexpr int64_t kMostGroup = RoundedTokens::kMostGroup;
constexpr int64_t kStripRows = 12;
constexpr int64_t kStripDepth = 1536;
constexpr int64_t kStripGroups = kStripDepth / 16;

// Calls `action` with the fastest products that are right for these tokens' weights.
template <class Action>
void with_products_for(const RoundedTokens& tokens, const Action& action) {
  tokens.are_for_nibbles ? with_byte_products<NibbleProducts>(action)
                         : with_byte_products<WidenedProducts>(action);
}

template <class Products, class T>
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
    round_group<Products>(reinterpret_cast<const Floats*>(squares.data()), tokens.group,
                          tokens.are_for_nibbles ? kNibbleExcess : kByteExcess, to);
    to += (2 + tokens.group / 4) * kLanes;
  }
}

// Some rows of the weight, over a part of the depth, as bytes.
template <class Products>
struct Unpacked {
  static constexpr int64_t kStep = (Products::kParts - 1) * kPartStep + kStripDepth + 64;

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
        for (int64_t j = 0; j < 16; ++j) bytes[i][k + j] += kByteExcess - kNibbleExcess - zero;
      }
      for (int64_t k = 0; Products::kParts > 1 && k < count; k += kVectorBytes) {
        store_parts<Products>(&bytes[i][k], load_bytes(&bytes[i][k]));
      }
    }
    upcoming = rows.codes + (first_row + kStripRows) * rows.row_bytes() +
               kStripRows * first * rows.format->bits / 8;
    bytes_of_group = group * rows.format->bits / 8;
  }

  alignas(64) std::array<std::array<uint8_t, kStep>, kStripRows> bytes;
  std::array<std::array<float, kStripGroups>, kStripRows> scales;
  int64_t groups;
  const uint8_t* upcoming;  // the codes to prefetch meanwhile
  int64_t bytes_of_group;   // in a row of those
};

template <class Products>
struct Block {
  const Unpacked<Products>& weights;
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
[[gnu::flatten, gnu::noinline]] void multiply_block(const Block<Products>& block) {
  std::array<std::array<Floats, Vectors>, Rows> totals{};
  const Unpacked<Products>& weights = block.weights;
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
      unroll<4>([&](auto k) TORCH_ORT_INLINE {
        add_word<Products>(
            sums, [&](int64_t i) TORCH_ORT_INLINE { return a + i * weights.kStep + 4 * k; },
            [&](int64_t v) TORCH_ORT_INLINE { return b + v * vector_step + k * kLanes; });
      });
    }
    unroll<Rows>([&](auto i) {
      unroll<Vectors>([&](auto v) {
        Floats scale = load(token_scales + v * vector_step);
        if constexpr (!HasOneScale) scale *= weights.scales[block.row + i][group];
        totals[i][v] += __builtin_convertvector(Products::total(sums[i][v]), Floats) * scale;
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

// The rows of the result that a call ends by writing. They are far away, and each is too short for
// the processor to prefetch, so a few are fetched before each block.
class Result {
 public:
  Result(float* data, int64_t step, Extent extent) : data_(data), step_(step), extent_(extent) {}

  void prefetch(int64_t tokens) {
    if (data_ == nullptr) return;
    for (tokens = std::min(extent_.rows, fetched_ + tokens); fetched_ < tokens; ++fetched_) {
      const float* row = data_ + fetched_ * step_;
      for (int64_t i = 0; i < extent_.columns; i += 16) __builtin_prefetch(row + i, 1, 2);
    }
  }

  [[gnu::flatten, gnu::noinline]] void write(const float* sums, int64_t sum_step) const {
    if (data_ == nullptr) return;
    for (int64_t token = 0; token < extent_.rows; token += kLanes) {
      for (int64_t row = 0; row < extent_.columns; row += kLanes) {
        transpose([=](int64_t i) { return sums + (row + i) * sum_step + token; },
                  [first = data_ + token * step_ + row, step = step_](int64_t i) {
                    return first + i * step;
                  },
                  std::min(kLanes, extent_.columns - row), std::min(kLanes, extent_.rows - token));
      }
    }
  }

 private:
  float* data_;
  int64_t step_;
  Extent extent_;
  int64_t fetched_ = 0;
};

// The integers and their floats take three quarters of 32 registers. With 16, the floats are
// spilled.
template <class Products, bool HasOneScale>
void multiply_all(const CodedRows& rows, const RoundedTokens& tokens, float* sums, int64_t step,
                  Result result) {
  constexpr int64_t kSums = 12;
  const int64_t words = tokens.group / 4;
  const int64_t width = tokens.width();
  Unpacked<Products> weights;
  for (int64_t row = 0; row < rows.count; row += kStripRows) {
    for (int64_t first = 0; first < rows.depth; first += kStripDepth) {
      weights.fill(rows, row, first, tokens.group);
      const float* data = tokens.data + first / tokens.group * (2 + words) * kLanes;
      for (int64_t token = 0; token < tokens.count; token += 2 * kLanes) {
        const bool has_two = tokens.count - token > kLanes;
        for (int64_t i = 0; i < std::min(kStripRows, rows.count - row);
             i += has_two ? kSums / 2 : kSums) {
          const Block<Products> block{weights,
                                      i,
                                      rows.count - row - i,
                                      data + token * width,
                                      kLanes * width,
                                      words,
                                      sums + (row + i) * step + token,
                                      step,
                                      first != 0};
          result.prefetch(kLanes / 4);  // all of them, in 48 rows
          has_two ? multiply_block<Products, kSums / 2, 2, HasOneScale>(block)
                  : multiply_block<Products, kSums, 1, HasOneScale>(block);
        }
      }
    }
  }
  result.write(sums, step);
}

}  // namespace

void round_tokens(Elements from, int64_t token_step, const RoundedTokens& to) {
  with_stored_type(from.dtype, [&]<class T>(T* /*null*/) {
    with_products_for(to, [&]<class Products>(Products /*kind*/) {
      round_all<Products>(static_cast<const T*>(from.address), token_step, to);
    });
  });
}

void multiply_rounded(const CodedRows& rows, const RoundedTokens& tokens, float* sums, int64_t step,
                      float* result, int64_t result_step) {
  with_products_for(tokens, [&]<class Products>(Products /*kind*/) {
    (rows.blocks == 1
         ? multiply_all<Products, true>
         : multiply_all<Products, false>)(rows, tokens, sums, step,
                                          {result, result_step, {tokens.count, rows.count}});
  });
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
