#pragma once

// The block of a product that fits the registers, for any of the arithmetics in words.h.

#include "runtime/cpu/simd/simd.h"
#include "runtime/cpu/simd/words.h"

// GCC's `flatten` can leave a nested lambda out of line, and the sums are then in memory.
#define TORCH_ORT_INLINE __attribute__((always_inline))

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {

// The sums take three quarters of the registers.
inline constexpr int64_t kBlockRows = MatrixKernels::kRowsAtOnce;
inline constexpr int64_t kPanelVectors = kVectorBytes == 64 ? 4 : 2;
inline constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

// Where words are multiplied in parts, a row of `a` is stored in those, this many bytes apart.
inline constexpr int64_t kPartStep = 4 * BlockProduct::kMostDepth + 64;

template <class Products>
void store_parts(uint8_t* to, Words words) {
  unroll<Products::kParts>([&](auto part) {
    store(to + part * kPartStep, std::bit_cast<Bytes>(Products::part_of_a(words, part)));
  });
}

// One step along the depth: the word at `a(i)` times the vector at `b(v)` goes to sums[i][v].
template <class Products, class Sums, size_t Rows, size_t Vectors, class A, class B>
TORCH_ORT_INLINE inline void add_word(std::array<std::array<Sums, Vectors>, Rows>& sums, const A& a,
                                      const B& b) {
  unroll<Products::kParts>([&](auto part) TORCH_ORT_INLINE {
    std::array<Words, Vectors> factors;
    unroll<Vectors>(
        [&](auto v) TORCH_ORT_INLINE { factors[v] = Products::part_of_b(load_bytes(b(v)), part); });
    unroll<Rows>([&](auto i) TORCH_ORT_INLINE {
      const Words word = splat_word(a(i) + part * kPartStep);
      unroll<Vectors>([&](auto v) TORCH_ORT_INLINE {
        sums[i][v] = Products::add(sums[i][v], word, factors[v]);
      });
    });
  });
}

// Up to kBlockRows rows of a product.
template <class Products>
struct Strip {
  using Element = typename Products::Element;

  Strip(const BlockProduct& product, int64_t row) : product(product), row(row) {
    const auto start = [&](int64_t i) {
      return static_cast<const Element*>(product.a.data.address) +
             product.a.rows[std::min(product.extent.rows - 1, i)];
    };
    for (int64_t i = 0; i < kBlockRows; ++i) {
      present[i] = start(row + i);
      upcoming[i] = start(row + kBlockRows + i);
    }
  }

  // Its first columns.
  void multiply(int64_t columns) const {
    static constexpr auto kBlocks = []<size_t... Index>(std::index_sequence<Index...>) {
      return std::array{
          &Strip::multiply_block<Index / kPanelVectors + 1, Index % kPanelVectors + 1>...};
    }(std::make_index_sequence<kBlockRows * kPanelVectors>());
    const int64_t rows = std::min(kBlockRows, product.extent.rows - row);
    int64_t column = 0;
    // Eight sums are the fewest that keep the multipliers busy, so few rows take several panels.
    for (; rows == 1 && column + 8 * kLanes <= columns; column += 8 * kLanes)
      multiply_block<1, 8>(column);
    for (; rows == 2 && column + 4 * kLanes <= columns; column += 4 * kLanes)
      multiply_block<2, 4>(column);
    for (; column < columns; column += kPanelWidth) {
      const int64_t vectors = std::min(kPanelVectors, (columns - column + kLanes - 1) / kLanes);
      (this->*kBlocks[(rows - 1) * kPanelVectors + vectors - 1])(column);
    }
  }

  const BlockProduct& product;
  int64_t row;
  std::array<const Element*, kBlockRows> present;
  std::array<const Element*, kBlockRows> upcoming;
  const int32_t* offsets_of_columns = nullptr;  // that are taken from sums of integers, or null

 private:
  using Sums = typename Products::Sums;

  template <int64_t Rows, int64_t Vectors>
  [[gnu::flatten, gnu::noinline]] void multiply_block(int64_t column) const {
    std::array<const Element*, Rows> a;
    std::array<std::array<Sums, Vectors>, Rows> sums;
    unroll<Rows>([&](auto i) TORCH_ORT_INLINE {
      a[i] = present[i];
      unroll<Vectors>([&](auto v) TORCH_ORT_INLINE {
        sums[i][v] = Sums{};
        __builtin_prefetch(product.c + product.c_rows[row + i] + column + v * kLanes, 1);
      });
    });
    const int64_t panel_step = product.panel_step;
    const float* b = product.b + column / kPanelWidth * panel_step;
    const int64_t* offsets = product.a.columns;
    const auto step = [&](int64_t offset) TORCH_ORT_INLINE {
      add_word<Products>(
          sums, [&](int64_t i) TORCH_ORT_INLINE { return a[i] + offset; },
          [&](int64_t v) TORCH_ORT_INLINE {
            return b + v / kPanelVectors * panel_step + v % kPanelVectors * kLanes;
          });
      b += kPanelWidth;
    };
    const int64_t* end = offsets + product.depth;
    // Each of three strips of rows prefetches a third of the next block's panel.
    constexpr int64_t kLinesAhead = (8 * kPanelWidth / 16 + 2) / 3;
    const float* ahead =
        b + product.next_b + row / kBlockRows % 3 * (product.depth / 8) * kLinesAhead * 16;
    // A cache line covers two iterations, so each iteration prefetches three of the next six rows.
    for (int64_t half = 0; end - offsets >= 8; offsets += 8, half = 3 - half) {
      unroll<3>([&](auto i)
                    TORCH_ORT_INLINE { __builtin_prefetch(upcoming[half + i] + *offsets, 0, 2); });
      unroll<kLinesAhead>([&](auto line)
                              TORCH_ORT_INLINE { __builtin_prefetch(ahead + 16 * line, 0, 2); });
      ahead += 16 * kLinesAhead;
      unroll<8>([&](auto k) TORCH_ORT_INLINE { step(offsets[k]); });
    }
    for (; offsets != end; ++offsets) step(*offsets);
    const int64_t last = std::min(kLanes, product.extent.columns - column - (Vectors - 1) * kLanes);
    const bool adds = product.adds;
    const float factor = product.factor;
    unroll<Rows>([&](auto i) TORCH_ORT_INLINE {
      float* c = product.c + product.c_rows[row + i] + column;
      unroll<Vectors>([&](auto v) TORCH_ORT_INLINE {
        const int64_t lanes = v + 1 == Vectors ? last : kLanes;
        Sums total = sums[i][v];
        if constexpr (std::is_same_v<Sums, Floats>) {
          total *= factor;
        } else if (offsets_of_columns != nullptr) {
          total -= load(offsets_of_columns + column + v * kLanes);
        }
        if (adds) total += std::bit_cast<Sums>(load(c + v * kLanes, lanes));
        store(c + v * kLanes, std::bit_cast<Floats>(total), lanes);
      });
    });
  }
};

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
