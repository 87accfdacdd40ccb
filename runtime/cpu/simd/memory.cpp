// Loads, stores and casts.

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Half.h>

#include "runtime/cpu/simd/simd.h"
#include "runtime/cpu/simd/transpose.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

using graph::DType;

// Any byte but 0 is true.
struct Bool {
  template <class T>
  explicit Bool(T value) : byte(value != 0) {}
  explicit operator int32_t() const { return byte != 0 ? 1 : 0; }

  uint8_t byte;
};

// Calls `action` with the type that memory holds, and a zero of the register type.
template <class Action>
Run with_types(DType dtype, const Action& action) {
  using std::type_identity;
  switch (dtype) {
    case DType::Bool: return action(type_identity<Bool>(), int32_t{});
    case DType::UInt8: return action(type_identity<uint8_t>(), int32_t{});
    case DType::Int8: return action(type_identity<int8_t>(), int32_t{});
    case DType::Int16: return action(type_identity<int16_t>(), int32_t{});
    case DType::Float16: return action(type_identity<c10::Half>(), float{});
    case DType::BFloat16: return action(type_identity<c10::BFloat16>(), float{});
    case DType::Float8E4M3: return action(type_identity<c10::Float8_e4m3fn>(), float{});
    case DType::Float8E5M2: return action(type_identity<c10::Float8_e5m2>(), float{});
    default:
      return with_register_type(dtype,
                                [&]<class T>(T zero) { return action(type_identity<T>(), zero); });
  }
}

template <class To, class From>
To cast(From x) {
  if constexpr (std::is_same_v<To, uint8_t> && std::is_floating_point_v<From>) {
    return static_cast<To>(static_cast<int64_t>(x));  // as PyTorch, for negative numbers
  } else if constexpr (std::is_class_v<To> && !std::is_same_v<To, Bool>) {
    return To(static_cast<float>(x));
  } else {
    return static_cast<To>(x);
  }
}

template <class To, class From>
void cast_row(int64_t count, To* to, const From* from) {
  int64_t done = 0;
#ifdef __F16C__
  // The compiler does not vectorize these two.
  if constexpr (std::is_same_v<From, c10::Half>) {
    for (; done + 8 <= count; done += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done));
      _mm256_storeu_ps(to + done, _mm256_cvtph_ps(halves));
    }
  } else if constexpr (std::is_same_v<To, c10::Half> && std::is_same_v<From, float>) {
    for (; done + 8 <= count; done += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + done),
                       _mm256_cvtps_ph(_mm256_loadu_ps(from + done), _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
#pragma GCC ivdep
  for (int64_t i = done; i < count; ++i) to[i] = cast<To>(from[i]);
}

template <class From, class Stored, class Held>
void convert_tile(const Instruction& instruction, Frame& frame) {
  const auto row = [](int64_t count, Held* result, const From* x) {
    if constexpr (std::is_same_v<Stored, c10::Half>) {
      constexpr int64_t kChunk = 256;
      std::array<Stored, kChunk> rounded;
      for (int64_t i = 0; i < count; i += kChunk) {
        cast_row(std::min(kChunk, count - i), rounded.data(), x + i);
        cast_row(std::min(kChunk, count - i), result + i, rounded.data());
      }
    } else {
#pragma GCC ivdep
      for (int64_t i = 0; i < count; ++i) result[i] = cast<Held>(cast<Stored>(x[i]));
    }
  };
  for_each_row<Held>(instruction, frame, row, Operand<From>(instruction, frame, 0));
}

// A tile whose columns may be apart.
template <class T>
struct Strided : Tile<T> {
  int64_t column_step = 1;
};

void transpose_words(Extent extent, const float* from, int64_t from_step, float* to,
                     int64_t to_step) {
  for (int64_t i = 0; i < extent.rows; i += kLanes) {
    for (int64_t j = 0; j < extent.columns; j += kLanes) {
      transpose([=](int64_t row) { return from + (i + row) * from_step + j; },
                [=](int64_t column) { return to + (j + column) * to_step + i; },
                std::min(kLanes, extent.rows - i), std::min(kLanes, extent.columns - j));
    }
  }
}

template <class To, class From>
void copy_tile(Extent extent, Strided<To> to, Strided<const From> from) {
  auto [rows, columns] = extent;
  if (columns == 1 || (to.column_step == 1 && from.column_step == 1)) {
    if (to.row_step == columns && from.row_step == columns) columns *= std::exchange(rows, 1);
    for (int64_t row = 0; row < rows; ++row) cast_row(columns, to.row(row), from.row(row));
    return;
  }
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, float>) {
    if (rows > 2 && from.row_step == 1 && to.column_step == 1) {
      return transpose_words({columns, rows}, from.data, from.column_step, to.data, to.row_step);
    }
    if (rows > 2 && to.row_step == 1 && from.column_step == 1) {
      return transpose_words(extent, from.data, from.row_step, to.data, to.column_step);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; ++i) {
      to.row(row)[i * to.column_step] = cast<To>(from.row(row)[i * from.column_step]);
    }
  }
}

// Where a tile's rows start in memory, before each element's own offset.
template <class T>
struct RowStarts {
  const T* at(int64_t row) const { return memory.row(row) + *offsets.row(row); }

  Tile<T> memory;
  Tile<const int64_t> offsets;
};

#ifdef __AVX512F__
// Loads one vector of each row by two loads and a permutation. That takes offsets which all lie
// between those of its ends, and ends that are close, as in padding, flipping and resizing.
bool gather_nearby(Tile<float> to, RowStarts<float> from, int64_t rows, const int64_t* offsets) {
  constexpr int64_t kFloatsAhead = 2048;  // a tile or two
  const int64_t lowest = std::min(offsets[0], offsets[kLanes - 1]);
  const int64_t span = std::abs(offsets[kLanes - 1] - offsets[0]) + 1;
  if (span > 2 * kLanes) return false;
  const __m512i first = _mm512_loadu_si512(offsets) - lowest;
  const __m512i second = _mm512_loadu_si512(offsets + kLanes / 2) - lowest;
  if (_mm512_cmpge_epu64_mask(_mm512_max_epu64(first, second), _mm512_set1_epi64(span)) != 0)
    return false;
  const auto low_halves = std::bit_cast<__m512i>(lane_numbers<int32_t>() * 2);
  const auto places = std::bit_cast<Words>(_mm512_permutex2var_epi32(first, low_halves, second));
  // The second load ends at the highest offset, so that it needs no mask.
  const auto overlap = static_cast<int32_t>(2 * kLanes - span);
  const auto lanes = std::bit_cast<__m512i>(places < int32_t{kLanes} ? places : places + overlap);
  for (int64_t row = 0; row < rows; ++row) {
    const float* start = from.at(row) + lowest;
    __builtin_prefetch(start + kFloatsAhead);
    __builtin_prefetch(start + kFloatsAhead + kLanes);
    const Floats near = load(start, std::min(span, kLanes));
    const Floats far = span > kLanes ? load(start + span - kLanes) : near;
    store(to.row(row), _mm512_permutex2var_ps(near, lanes, far));
  }
  return true;
}
#endif

template <class Held, class Stored>
void gather_tile(Extent extent, Tile<Held> to, RowStarts<Stored> from, Tile<const int64_t> offsets,
                 int64_t step) {
  const auto one_by_one = [&](int64_t first, int64_t count) {
    for (int64_t row = 0; row < extent.rows; ++row) {
      const Stored* start = from.at(row);
      for (int64_t i = first; i < first + count; ++i)
        to.row(row)[i] = cast<Held>(start[offsets.row(row)[i] + i * step]);
    }
  };
#ifdef __AVX512F__
  if constexpr (std::is_same_v<Stored, float>) {
    if (step == 0 && extent.columns >= kLanes && (offsets.row_step == 0 || extent.rows == 1)) {
      for (int64_t next = 0; next < extent.columns; next += kLanes) {
        const int64_t i = std::min(next, extent.columns - kLanes);
        if (!gather_nearby({to.data + i, to.row_step}, from, extent.rows, offsets.data + i))
          one_by_one(i, kLanes);
      }
      return;
    }
  }
#endif
  one_by_one(0, extent.columns);
}

// Moves a tile between its register and memory, in the direction that `IsLoad` says.
template <class Stored, class Held, Offsets Kind, bool IsLoad>
void move_tile(const Instruction& instruction, Frame& frame) {
  const Extent extent = frame.extent(instruction.form);
  const Spot spot = frame.locate(instruction);
  const Tile<Stored> memory = spot.tile<Stored>();
  const Tile<Held> held =
      IsLoad ? frame.result<Held>(instruction) : frame.operand<Held>(instruction, 1);
  const auto move = [&](Extent part, Stored* far, Held* near) {
    if constexpr (IsLoad) {
      copy_tile<Held, Stored>(part, {{near, held.row_step}},
                              {{far, spot.row_step}, spot.column_step});
    } else {
      copy_tile<Stored, Held>(part, {{far, spot.row_step}, spot.column_step},
                              {{near, held.row_step}});
    }
  };
  if constexpr (Kind == Offsets::None) return move(extent, memory.data, held.data);
  const auto offsets = frame.operand<const int64_t>(instruction, 0);
  if constexpr (Kind == Offsets::PerElement && IsLoad) {
    static constexpr int64_t kZero = 0;
    const auto by_row = instruction.operands[2] == Instruction::kNone
                            ? Tile<const int64_t>{&kZero, 0}
                            : frame.operand<const int64_t>(instruction, 2);
    return gather_tile<Held, Stored>(extent, held, {memory, by_row}, offsets, spot.column_step);
  }
  for (int64_t row = 0; row < extent.rows; ++row) {
    if constexpr (Kind == Offsets::PerRow) {
      move({1, extent.columns}, memory.row(row) + *offsets.row(row), held.row(row));
      continue;
    }
    for (int64_t i = 0; i < extent.columns; ++i)
      memory.row(row)[offsets.row(row)[i] + i * spot.column_step] = cast<Stored>(held.row(row)[i]);
  }
}

template <class Stored, class Held, bool IsLoad>
Run mover_of(Offsets offsets) {
  switch (offsets) {
    case Offsets::None: return move_tile<Stored, Held, Offsets::None, IsLoad>;
    case Offsets::PerRow: return move_tile<Stored, Held, Offsets::PerRow, IsLoad>;
    default: return move_tile<Stored, Held, Offsets::PerElement, IsLoad>;
  }
}

template <bool IsLoad>
Run mover(DType dtype, Offsets offsets) {
  return with_types(dtype, [&]<class Stored, class Held>(std::type_identity<Stored>, Held) {
    return mover_of<Stored, Held, IsLoad>(offsets);
  });
}

template <class T>
void refer_to(const Instruction& instruction, Frame& frame) {
  Spot spot = frame.locate(instruction);
  if (instruction.operands[0] != Instruction::kNone) {
    spot.first += *frame.operand<const int64_t>(instruction, 0).data;
  }
  frame.define(instruction, spot.tile<T>());
}

}  // namespace

Run convert(DType from_register, DType to) {
  return with_register_type(from_register, [&]<class From>(From) {
    return with_types(to, []<class Stored, class Held>(std::type_identity<Stored>, Held) -> Run {
      return convert_tile<From, Stored, Held>;
    });
  });
}

Run load_tile(DType dtype, Offsets offsets) { return mover<true>(dtype, offsets); }
Run store_tile(DType dtype, Offsets offsets) { return mover<false>(dtype, offsets); }

Run load_as_floats(DType dtype, Offsets offsets) {
  if (dtype == DType::UInt8) return mover_of<uint8_t, float, true>(offsets);
  return dtype == DType::Int8 ? mover_of<int8_t, float, true>(offsets) : nullptr;
}

Run refer(DType dtype) {
  return with_types(dtype, []<class Stored, class Held>(std::type_identity<Stored>, Held) -> Run {
    return refer_to<Stored>;
  });
}

void literal(const Instruction& instruction, Frame& frame) {
  std::memcpy(frame.result<int64_t>(instruction).data, &instruction.bits, sizeof(int64_t));
}

void count_positions(const Instruction& instruction, Frame& frame) {
  const auto [rows, columns] = frame.extent(instruction.form);
  const Spot spot = frame.locate(instruction);
  const Tile<int64_t> result = frame.result<int64_t>(instruction);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = spot.first + row * spot.row_step;
    for (int64_t i = 0; i < columns; ++i) result.row(row)[i] = first + i * spot.column_step;
  }
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
