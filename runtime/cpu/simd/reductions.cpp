// A tile's terms are combined in their own type, in many lanes, and then go into wide accumulators.

#include <cmath>
#include <functional>
#include <limits>

#include "runtime/cpu/simd/narrow.h"
#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

using graph::Op;

constexpr int64_t kVectorsAtOnce = 4;
constexpr int64_t kMostNarrowTerms = 64;  // in one lane, down the rows
// Each was the fastest on an AMD EPYC with vectors of that width.
constexpr int64_t kPrefetchBytes = kVectorBytes == 64 ? 2048 : 512;

template <class T>
using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

template <class Combine, class T>
constexpr T neutral() {
  using Limits = std::numeric_limits<T>;
  if (std::is_same_v<Combine, Greatest>) {
    return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  }
  if (std::is_same_v<Combine, Least>)
    return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return std::is_same_v<Combine, std::multiplies<>> ? 1 : 0;
}

enum class Factor : uint8_t { None, Each, Repeated };

template <class T, Factor Kind = Factor::None, class Stored = T>
struct Terms {
  Terms(const Instruction& instruction, const Frame& frame)
      : terms(frame.operand<const Stored>(instruction, 1)),
        factors(frame.operand<const T>(instruction, Kind == Factor::None ? 1 : 2)) {}

  // `count` is left out for a whole vector.
  template <class... Count>
  Vector<T> at(int64_t row, int64_t column, Count... count) const {
    Vector<T> vector;
    if constexpr (std::is_same_v<Stored, T>) {
      vector = load(terms.row(row) + column, count...);
    } else {
      vector = widened(terms.row(row) + column, count...);
    }
    if constexpr (Kind == Factor::Each) return vector * load(factors.row(row) + column, count...);
    if constexpr (Kind == Factor::Repeated) return vector * *factors.row(row);
    return vector;
  }

  Tile<const Stored> terms;
  Tile<const T> factors;
};

template <class Combine, class T, Factor Kind, class Stored>
T fold_row(const Terms<T, Kind, Stored>& x, int64_t row, int64_t columns) {
  constexpr int64_t kStep = kLanesOf<T>;
  constexpr int64_t kAhead = kPrefetchBytes / sizeof(Stored);
  const Combine combine;
  const Vector<T> nothing = splat(neutral<Combine, T>());
  Vector<T> total = nothing;
  int64_t i = 0;
  if (columns >= kVectorsAtOnce * kStep) {
    std::array<Vector<T>, kVectorsAtOnce> partial{nothing, nothing, nothing, nothing};
    for (; i + kVectorsAtOnce * kStep <= columns; i += kVectorsAtOnce * kStep) {
      unroll<kVectorsAtOnce>([&](auto v) {
        // The terms of a product are weights, which come from far away.
        if constexpr (Kind != Factor::None && v * kStep * sizeof(Stored) % 64 == 0) {
          __builtin_prefetch(x.terms.row(row) + i + v * kStep + kAhead);
        }
        partial[v] = combine(partial[v], x.at(row, i + v * kStep));
      });
    }
    total = combine(combine(partial[0], partial[1]), combine(partial[2], partial[3]));
  }
  for (; i + kStep <= columns; i += kStep) total = combine(total, x.at(row, i));
  if (const int64_t rest = columns - i; rest > 0) {
    total = combine(total, lane_numbers<T>() < static_cast<T>(rest) ? x.at(row, i, rest) : nothing);
  }
  return fold_lanes<T>(total, combine);
}

template <class Combine, class T, Factor Kind, class Stored>
[[gnu::flatten]] void along_columns(const Instruction& instruction, Frame& frame) {
  const auto [rows, columns] = frame.extent(instruction.form);
  const auto totals = frame.operand<Wide<T>>(instruction, 0);
  const Terms<T, Kind, Stored> x(instruction, frame);
  for (int64_t row = 0; row < rows; ++row) {
    *totals.row(row) = Combine()(*totals.row(row), Wide<T>{fold_row<Combine>(x, row, columns)});
  }
}

// Combines some rows of some vectors, into their columns' accumulators.
template <class Combine, int64_t Vectors, class T, Factor Kind, class Stored, class... Count>
void fold_down(const Terms<T, Kind, Stored>& x, int64_t first, int64_t end, int64_t column,
               Wide<T>* totals, Count... count) {
  constexpr int64_t kStep = kLanesOf<T>;
  std::array<Vector<T>, Vectors> partial;
  unroll<Vectors>([&](auto v) { partial[v] = x.at(first, column + v * kStep, count...); });
  for (int64_t row = first + 1; row < end; ++row) {
    unroll<Vectors>([&](auto v) {
      partial[v] = Combine()(partial[v], x.at(row, column + v * kStep, count...));
    });
  }
  const auto lanes = std::bit_cast<std::array<T, Vectors * kStep>>(partial);
  for (int64_t i = 0; i < std::min({Vectors * kStep, count...}); ++i) {
    totals[column + i] = Combine()(totals[column + i], Wide<T>{lanes[i]});
  }
}

template <class Combine, class T, Factor Kind, class Stored>
[[gnu::flatten]] void keeping_columns(const Instruction& instruction, Frame& frame) {
  constexpr int64_t kStep = kLanesOf<T>;
  const auto [rows, columns] = frame.extent(instruction.form);
  const auto totals = frame.operand<Wide<T>>(instruction, 0);
  const Terms<T, Kind, Stored> x(instruction, frame);
  const int64_t together = totals.row_step == 0 ? kMostNarrowTerms : 1;
  for (int64_t first = 0; first < rows; first += together) {
    const int64_t end = std::min(rows, first + together);
    int64_t i = 0;
    for (; i + kVectorsAtOnce * kStep <= columns; i += kVectorsAtOnce * kStep) {
      fold_down<Combine, kVectorsAtOnce>(x, first, end, i, totals.row(first));
    }
    for (; i + kStep <= columns; i += kStep)
      fold_down<Combine, 1>(x, first, end, i, totals.row(first));
    if (i < columns) fold_down<Combine, 1>(x, first, end, i, totals.row(first), columns - i);
  }
}

template <class Total>
void start_with(const Instruction& instruction, const Frame& frame, Total nothing) {
  const auto [rows, columns] = frame.extent(instruction.form);
  std::fill_n(frame.result<Total>(instruction).data, rows * columns, nothing);
}

template <class Combine, class Total>
void merge(void* into, const void* from, int64_t count) {
  auto* totals = static_cast<Total*>(into);
  std::transform(totals, totals + count, static_cast<const Total*>(from), totals, Combine());
}

template <class Combine, class T, Factor Kind = Factor::None, class Stored = T>
Reducer folding(bool is_along_columns) {
  return {[](const Instruction& instruction, Frame& frame) {
            start_with(instruction, frame, neutral<Combine, Wide<T>>());
          },
          is_along_columns ? along_columns<Combine, T, Kind, Stored>
                           : keeping_columns<Combine, T, Kind, Stored>,
          nullptr, merge<Combine, Wide<T>>};
}

// Finds the first position of the extreme. The positions are those of the instruction's access.
template <class Extreme, class T>
struct Search {
  struct Candidate {
    Wide<T> value;
    int64_t index;
  };

  static bool are_alike(Wide<T> a, Wide<T> b) { return a == b || (std::isnan(a) && std::isnan(b)); }

  Candidate operator()(Candidate a, Candidate b) const {
    if (are_alike(a.value, b.value)) return b.index < a.index ? b : a;
    return are_alike(Extreme()(a.value, b.value), b.value) ? b : a;
  }

  static void start(const Instruction& instruction, Frame& frame) {
    start_with(instruction, frame, Candidate{neutral<Extreme, Wide<T>>(), INT64_MAX});
  }

  static int64_t find(const T* terms, int64_t columns, T value) {
    int64_t first = 0;
    const auto is_in = [&](Vector<T> x) {
      // NOLINTNEXTLINE(misc-redundant-expression): it finds NaN.
      return fold_lanes<T>((x == value) | (x != x) ? splat(T{1}) : splat(T{0}), std::plus<>()) != 0;
    };
    while (first + kLanesOf<T> < columns && !is_in(load(terms + first))) first += kLanesOf<T>;
    while (!are_alike(terms[first], value)) ++first;
    return first;
  }

  template <bool IsAlongColumns>
  static void accumulate(const Instruction& instruction, Frame& frame) {
    const auto [rows, columns] = frame.extent(instruction.form);
    const auto best = frame.operand<Candidate>(instruction, 0);
    const Terms<T> x(instruction, frame);
    const Spot spot = frame.locate(instruction);
    for (int64_t row = 0; row < rows; ++row) {
      const auto offer = [&](Candidate& holder, int64_t column) {
        const int64_t index = spot.first + row * spot.row_step + column * spot.column_step;
        holder = Search()(holder, {x.terms.row(row)[column], index});
      };
      if constexpr (IsAlongColumns) {
        offer(*best.row(row), find(x.terms.row(row), columns, fold_row<Extreme>(x, row, columns)));
      } else {
        for (int64_t column = 0; column < columns; ++column) offer(best.row(row)[column], column);
      }
    }
  }

  static void pick_index(const Instruction& instruction, Frame& frame) {
    const auto row = [](int64_t count, int64_t* result, const Candidate* best) {
      for (int64_t i = 0; i < count; ++i) result[i] = best[i].index;
    };
    for_each_row<int64_t>(instruction, frame, row, Operand<Candidate>(instruction, frame, 0));
  }

  static Reducer reducer(bool is_along_columns) {
    return {start, is_along_columns ? accumulate<true> : accumulate<false>, pick_index,
            merge<Search, Candidate>};
  }
};

}  // namespace

Reducer reducer(const Reduction& reduction) {
  const bool along = reduction.along_columns;
  if (reduction.has_factor) {
    return with_stored_type(reduction.dtype, [&]<class T>(T* /*null*/) {
      return reduction.factor_is_repeated ? folding<std::plus<>, float, Factor::Repeated, T>(along)
                                          : folding<std::plus<>, float, Factor::Each, T>(along);
    });
  }
  return with_register_type(reduction.dtype, [&]<class T>(T) {
    switch (reduction.op) {
      case Op::ReduceSum: return folding<std::plus<>, T>(along);
      case Op::ReduceProd: return folding<std::multiplies<>, T>(along);
      case Op::ReduceMax: return folding<Greatest, T>(along);
      case Op::ReduceMin: return folding<Least, T>(along);
      case Op::ArgMax: return Search<Greatest, T>::reducer(along);
      default: return Search<Least, T>::reducer(along);
    }
  });
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
