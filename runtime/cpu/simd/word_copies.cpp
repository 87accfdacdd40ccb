// The copies that feed a product of bfloat16 or of bytes.

#include "runtime/cpu/simd/simd.h"
#include "runtime/cpu/simd/transpose.h"
#include "runtime/cpu/simd/words.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

bool is_run(const int64_t* offsets, int64_t count) {
  int64_t differences = 0;
  for (int64_t i = 0; i < count; ++i) differences |= offsets[i] - offsets[0] - i;
  return differences == 0;
}

// `From` is a byte, or a type that is rounded to bfloat16. Elements past a count are zeros.
template <class From>
struct Joiner {
  static constexpr bool kHasBytes = std::is_same_v<From, uint8_t>;
  static constexpr bool kIsStored = kHasBytes || std::is_same_v<From, c10::BFloat16>;
  static constexpr int64_t kPerWord = kHasBytes ? 4 : 2;
  using Bits = std::conditional_t<kHasBytes, uint8_t, uint16_t>;

  // Neighbours in memory share a word.
  static Words along(const From* from, int64_t count) {
    if constexpr (kIsStored) {
      return load_bytes(from, count * static_cast<int64_t>(sizeof(From)));
    } else {
      const Floats rest = count > kLanes ? widened(from + kLanes, count - kLanes) : Floats{};
      return rounded(widened(from, std::min(count, kLanes)), rest);
    }
  }

  // Each element is the first of its own word.
  static Words apart(const From* from, int64_t count) {
    if constexpr (kIsStored) {
      return zero_extended<int32_t>(reinterpret_cast<const Bits*>(from), count);
    } else {
      const Words halves = rounded(widened(from, count), Floats{});
      return zero_extended<int32_t>(reinterpret_cast<const Bits*>(&halves), kLanes);
    }
  }

  static Words rounded([[maybe_unused]] Floats first, [[maybe_unused]] Floats second) {
    Words halves{};
#ifdef __AVX512F__
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(second), "v"(first));
#endif
    return halves;
  }

  // A vector for each of the square's rows.
  static void read_rows(Grid from, Extent extent, bool has_runs, Square& square) {
    const auto* data = static_cast<const From*>(from.data.address);
    std::array<From, kLanes * kPerWord> gathered;
    for (int64_t i = 0; i < extent.rows; ++i) {
      const From* row = data + from.rows[i];
      for (int64_t k = 0; !has_runs && k < extent.columns; ++k) gathered[k] = row[from.columns[k]];
      square[i] = std::bit_cast<Floats>(
          along(has_runs ? row + *from.columns : gathered.data(), extent.columns));
    }
  }

  // A vector for each of the square's words, if its rows are a run.
  static void read_words(Grid from, Extent extent, Square& square) {
    const auto* data = static_cast<const From*>(from.data.address) + *from.rows;
    for (int64_t k = 0; k < extent.columns; k += kPerWord) {
      Words words{};
      unroll<kPerWord>([&](auto j) {
        if (k + j < extent.columns)
          words |= apart(data + from.columns[k + j], extent.rows) << j * 32 / kPerWord;
      });
      square[k / kPerWord] = std::bit_cast<Floats>(words);
    }
  }

  [[gnu::flatten]] static void copy(Grid from, Grid to, Extent extent, int32_t flipped_bits) {
    constexpr int64_t kStep = kLanes * kPerWord;
    const bool writes_rows = extent.columns > kPerWord
                                 ? to.columns[1] == to.columns[0] + 1
                                 : !is_run(to.rows, std::min(kLanes, extent.rows));
    std::array<bool, BlockProduct::kMostDepth / kLanes> has_runs;
    for (int64_t k = 0; k < extent.columns; k += kStep) {
      has_runs[k / kStep] = is_run(from.columns + k, std::min(kStep, extent.columns - k));
    }
    Square square{};
    for (int64_t row = 0; row < extent.rows; row += kLanes) {
      const int64_t rows = std::min(kLanes, extent.rows - row);
      const bool are_rows_a_run = rows > 1 && is_run(from.rows + row, rows);
      for (int64_t k = 0; k < extent.columns; k += kStep) {
        const Grid part{from.data, from.rows + row, from.columns + k};
        const Extent size{rows, std::min(kStep, extent.columns - k)};
        const bool reads_rows = has_runs[k / kStep] || !are_rows_a_run;
        reads_rows ? read_rows(part, size, has_runs[k / kStep], square)
                   : read_words(part, size, square);
        if (reads_rows) prefetch_next_rows(part, std::min(kLanes, extent.rows - row - kLanes));
        if (reads_rows != writes_rows) transpose(square);
        const Grid target{to.data, to.rows + row, to.columns + k / kPerWord};
        const Extent words{rows, (size.columns + kPerWord - 1) / kPerWord};
        writes_rows ? write(square, target, words, flipped_bits)
                    : write(square, target.transposed(), {words.columns, words.rows}, flipped_bits);
      }
    }
  }

  // The rows are too short for the processor to see what comes next.
  static void prefetch_next_rows(Grid from, int64_t count) {
    const auto* first = static_cast<const From*>(from.data.address) + *from.columns;
    for (int64_t i = 0; i < count; ++i) __builtin_prefetch(first + from.rows[kLanes + i], 0, 2);
  }

  static void write(const Square& square, Grid to, Extent extent, int32_t flipped_bits) {
    auto* first = static_cast<int32_t*>(to.data.address) + *to.columns;
    for (int64_t i = 0; i < extent.rows; ++i) {
      store(first + to.rows[i], std::bit_cast<Words>(square[i]) ^ flipped_bits, extent.columns);
    }
  }
};

}  // namespace

void copy_words(Grid from, Grid to, Extent extent, Arithmetic arithmetic, bool makes_unsigned) {
  if (arithmetic == Arithmetic::Floats) return copy_grid(from, to, extent);
  if (arithmetic == Arithmetic::Quads) {
    return Joiner<uint8_t>::copy(from, to, extent,
                                 makes_unsigned ? static_cast<int32_t>(0x80808080) : 0);
  }
  if constexpr (kMayHaveDotProducts) {
    with_stored_type(from.data.dtype,
                     [&]<class T>(T* /*null*/) { Joiner<T>::copy(from, to, extent, 0); });
  }
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
