// The block of a product that fits the registers, and the copies that feed it.

#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

// The sums take three quarters of the registers.
constexpr int64_t kBlockRows = MatrixKernels::kRowsAtOnce;
constexpr int64_t kPanelVectors = kVectorBytes == 64 ? 4 : 2;
constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

using RowsOfA = std::array<const float*, kBlockRows>;

template <int64_t Rows, int64_t Vectors>
[[gnu::flatten]] void multiply_block(const BlockProduct& product, int64_t row, int64_t column,
                                     const RowsOfA& present, const RowsOfA& upcoming) {
  std::array<const float*, Rows> a;
  std::array<std::array<Floats, Vectors>, Rows> sums;
  unroll<Rows>([&](auto i) {
    a[i] = present[i];
    unroll<Vectors>([&](auto v) {
      sums[i][v] = Floats{};
      __builtin_prefetch(product.c + product.c_rows[row + i] + column + v * kLanes, 1);
    });
  });
  const float* b = product.b + column / kPanelWidth * product.panel_step;
  const int64_t* offsets = product.a.columns;
  const auto step = [&](int64_t offset) {
    std::array<Floats, Vectors> factors;
    unroll<Vectors>([&](auto v) { factors[v] = load(b + v * kLanes); });
    b += kPanelWidth;
    unroll<Rows>([&](auto i) {
      const Floats element = splat(a[i][offset]);
      unroll<Vectors>([&](auto v) { sums[i][v] += element * factors[v]; });
    });
  };
  const int64_t* end = offsets + product.depth;
  // A line of the cache lasts for two turns, and each turn asks for half of the rows.
  for (int64_t half = 0; end - offsets >= 8; offsets += 8, half = 3 - half) {
    unroll<3>([&](auto i) { __builtin_prefetch(upcoming[half + i] + *offsets, 0, 2); });
    unroll<8>([&](auto k) { step(offsets[k]); });
  }
  for (; offsets != end; ++offsets) step(*offsets);
  const int64_t last = std::min(kLanes, product.extent.columns - column - (Vectors - 1) * kLanes);
  const bool adds = product.adds;
  unroll<Rows>([&](auto i) {
    float* c = product.c + product.c_rows[row + i] + column;
    unroll<Vectors>([&](auto v) {
      const int64_t lanes = v + 1 == Vectors ? last : kLanes;
      store(c + v * kLanes, adds ? sums[i][v] + load(c + v * kLanes, lanes) : sums[i][v], lanes);
    });
  });
}

void multiply(const BlockProduct& product) {
  static constexpr auto kBlocks = []<size_t... Index>(std::index_sequence<Index...>) {
    return std::array{&multiply_block<Index / kPanelVectors + 1, Index % kPanelVectors + 1>...};
  }(std::make_index_sequence<kBlockRows * kPanelVectors>());
  const auto [rows, columns] = product.extent;
  const Grid<const float>& a = product.a;
  std::array<std::array<float, BlockProduct::kMostDepth + 16>, kBlockRows> copies;
  for (int64_t row = 0; row < rows; row += kBlockRows) {
    RowsOfA present;
    RowsOfA upcoming;
    for (int64_t i = 0; i < kBlockRows; ++i) {
      present[i] = a.data + a.rows[std::min(rows - 1, row + i)];
      upcoming[i] = a.data + a.rows[std::min(rows - 1, row + kBlockRows + i)];
      if (!product.copies_rows) continue;
      std::copy_n(present[i] + *a.columns, product.depth, copies[i].data());
      present[i] = copies[i].data() - *a.columns;
    }
    for (int64_t column = 0; column < columns; column += kPanelWidth) {
      const int64_t vectors = std::min(kPanelVectors, (columns - column + kLanes - 1) / kLanes);
      kBlocks[(std::min(kBlockRows, rows - row) - 1) * kPanelVectors + vectors - 1](
          product, row, column, present, upcoming);
    }
  }
}

// Up to a vector's worth of one axis of a copy, and whether its elements are next to each other.
struct Stretch {
  Stretch() = default;
  Stretch(const int64_t* all_from, const int64_t* all_to, int64_t first, int64_t end)
      : from(all_from + first), to(all_to + first), count(std::min(kLanes, end - first)) {
    for (int64_t i = 1; i < count; ++i) {
      is_source_run &= from[i] == from[0] + i;
      is_target_run &= to[i] == to[0] + i;
    }
  }

  const int64_t* from = nullptr;
  const int64_t* to = nullptr;
  int64_t count = 0;
  bool is_source_run = true;
  bool is_target_run = true;
};

void copy_square(const float* from, float* to, const Stretch& down, const Stretch& across) {
  const auto source = [&, first = from + *across.from](int64_t i) { return first + down.from[i]; };
  if (across.is_source_run && across.is_target_run) {
    for (int64_t i = 0; i < down.count; ++i) {
      store(to + *across.to + down.to[i], load(source(i), across.count), across.count);
    }
  } else if (across.is_source_run && down.is_target_run) {
    transpose(
        source, [&, first = to + *down.to](int64_t j) { return first + across.to[j]; }, down.count,
        across.count);
  } else {
    for (int64_t i = 0; i < down.count; ++i) {
      const float* row = from + down.from[i];
      float* target = to + down.to[i];
      for (int64_t j = 0; j < across.count; ++j) target[across.to[j]] = row[across.from[j]];
    }
  }
}

// It follows the source's memory.
void copy(Grid<const float> from, Grid<float> to, Extent extent) {
  const auto gap = [](const int64_t* offsets, int64_t count) {
    return count > 1 ? std::abs(offsets[1] - offsets[0]) : INT64_MAX;
  };
  if (gap(from.rows, extent.rows) < gap(from.columns, extent.columns)) {
    return copy(from.transposed(), to.transposed(), {extent.columns, extent.rows});
  }
  std::array<Stretch, 32> across;
  for (int64_t column = 0; column < extent.columns;) {
    size_t count = 0;
    for (; count < across.size() && column < extent.columns; column += kLanes) {
      across[count++] = {from.columns, to.columns, column, extent.columns};
    }
    for (int64_t row = 0; row < extent.rows; row += kLanes) {
      const Stretch down(from.rows, to.rows, row, extent.rows);
      for (size_t i = 0; i < count; ++i) copy_square(from.data, to.data, down, across[i]);
    }
  }
}

void add(float* total, const float* part, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] += part[i];
}

}  // namespace

MatrixKernels matrix_kernels() { return {kLanes, kPanelWidth, copy, multiply, add}; }

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
