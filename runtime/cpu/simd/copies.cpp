// The copies that feed a product and take its result away.

#include "runtime/cpu/simd/simd.h"
#include "runtime/cpu/simd/transpose.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

// So few, such as an image's colours, are not worth the shuffles of a whole square.
constexpr int64_t kFewRows = kLanes / 4;
constexpr size_t kLongRunBytes = 384;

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

template <class From, class To>
void copy_square(const From* from, To* to, const Stretch& down, const Stretch& across) {
  const auto source = [rows = down.from, first = from + *across.from](int64_t i) {
    return first + rows[i];
  };
  if (across.is_source_run && across.is_target_run) {
    const auto copy_rows = [&, rows = down.to, count = down.count,
                            first = to + *across.to](auto... lanes) {
      for (int64_t i = 0; i < count; ++i) {
        store_rounded(first + rows[i], widened(source(i), lanes...), lanes...);
      }
    };
    across.count == kLanes ? copy_rows() : copy_rows(across.count);
  } else if (across.is_source_run && down.is_target_run && down.count > kFewRows) {
    transpose(
        source, [rows = across.to, first = to + *down.to](int64_t j) { return first + rows[j]; },
        down.count, across.count);
  } else {
    for (int64_t i = 0; i < down.count; ++i) {
      const From* row = from + down.from[i];
      To* target = to + down.to[i];
      for (int64_t j = 0; j < across.count; ++j) {
        target[across.to[j]] = static_cast<To>(row[across.from[j]]);
      }
    }
  }
}

bool is_run(const int64_t* offsets, int64_t count) {
  int64_t gaps = 0;
  for (int64_t i = 0; i < count; ++i) gaps |= offsets[i] - offsets[0] - i;
  return gaps == 0;
}

// For rows that are contiguous on both sides.
template <class From, class To>
void copy_runs(Grid from, Grid to, Extent extent) {
  constexpr int64_t kRowsAhead = 2;
  const auto* source = static_cast<const From*>(from.data.address) + *from.columns;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const From* run = source + from.rows[row];
    const From* upcoming = source + from.rows[std::min(row + kRowsAhead, extent.rows - 1)];
    To* target = static_cast<To*>(to.data.address) + *to.columns + to.rows[row];
    for_each_vector(extent.columns, [&](int64_t i, auto... lanes) {
      __builtin_prefetch(upcoming + i);
      store_rounded(target + i, widened(run + i, lanes...), lanes...);
    });
  }
}

template <class From, class To>
[[gnu::flatten]] void copy_squares(Grid from, Grid to, Extent extent) {
  if (extent.columns * sizeof(From) >= kLongRunBytes && is_run(from.columns, extent.columns) &&
      is_run(to.columns, extent.columns)) {
    return copy_runs<From, To>(from, to, extent);
  }
  const auto* source = static_cast<const From*>(from.data.address);
  std::array<Stretch, 32> across;
  for (int64_t column = 0; column < extent.columns;) {
    size_t count = 0;
    for (; count < across.size() && column < extent.columns; column += kLanes) {
      across[count++] = {from.columns, to.columns, column, extent.columns};
    }
    for (int64_t row = 0; row < extent.rows; row += kLanes) {
      const Stretch down(from.rows, to.rows, row, extent.rows);
      const int64_t* upcoming = from.rows + row + kLanes;
      const int64_t rows_to_come = std::min(kLanes, extent.rows - row - kLanes);
      for (size_t i = 0; i < count; ++i) {
        // The rows are too short for the processor to see what comes next.
        if (i * kLanes * sizeof(From) % 64 == 0) {
          for (int64_t k = 0; k < rows_to_come; ++k) {
            __builtin_prefetch(source + upcoming[k] + *across[i].from, 0, 2);
          }
        }
        copy_square(source, static_cast<To*>(to.data.address), down, across[i]);
      }
    }
  }
}

}  // namespace

// It follows the source's memory.
void copy_grid(Grid from, Grid to, Extent extent) {
  const auto gap = [](const int64_t* offsets, int64_t count) {
    return count > 1 && offsets[1] != offsets[0] ? std::abs(offsets[1] - offsets[0]) : INT64_MAX;
  };
  if (gap(from.rows, extent.rows) < gap(from.columns, extent.columns)) {
    return copy_grid(from.transposed(), to.transposed(), {extent.columns, extent.rows});
  }
  switch (to.data.dtype) {
    case graph::DType::Float16: return copy_squares<float, c10::Half>(from, to, extent);
    case graph::DType::BFloat16:
      if (from.data.are_floats()) return copy_squares<float, c10::BFloat16>(from, to, extent);
      return copy_squares<c10::BFloat16, c10::BFloat16>(from, to, extent);
    case graph::DType::UInt8: return copy_squares<int8_t, int8_t>(from, to, extent);
    default:
      with_stored_type(from.data.dtype,
                       [&]<class T>(T* /*null*/) { copy_squares<T, float>(from, to, extent); });
  }
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
