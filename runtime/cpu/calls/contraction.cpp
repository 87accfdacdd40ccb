// We have our own contraction because, on AMD processors, it runs at 0.9 to 1.5 times the speed of
// MKL's with no packed copy of the weight. Calling oneDNN through PyTorch would add about 20 us to
// each layer, which is as long as a small layer takes.

#include "runtime/cpu/calls/contraction.h"

#include <algorithm>
#include <array>
#include <limits>

#include "runtime/cpu/calls/panels.h"
#include "runtime/cpu/kernels/dispatch.h"
#include "runtime/cpu/kernels/workspace.h"

namespace torch_ort::runtime::cpu {
namespace {

// The limits of a block. Its rows go through in strips, which are whole vectors and whole blocks of
// registers.
constexpr int64_t kStrip = 48;
constexpr int64_t kMostRows = 21 * kStrip;
constexpr int64_t kMostColumns = BlockProduct::kMostColumns;
constexpr int64_t kMostDepth = BlockProduct::kMostDepth;
constexpr int64_t kFewRows = 64;
constexpr int64_t kFewColumns = 128;
constexpr int64_t kLeastDotDepth = 128;
constexpr int64_t kStripStep = kMostDepth + 16;

Contraction flipped(Contraction x) {
  std::swap(x.a, x.b);
  std::swap(x.rows, x.columns);
  for (Loops* loops : {&x.batch, &x.rows, &x.columns, &x.depth}) {
    for (Loop& loop : *loops) std::swap(loop.a, loop.b);
  }
  return x;
}

int64_t words_of(const Contraction& x) {
  return divide_up(count_of(x.depth), per_word(x.arithmetic()));
}

// The depth of `a`, if each word is in one piece there.
Loops in_words(const Contraction& x) {
  Loops depth = x.depth;
  depth.back().size /= per_word(x.arithmetic());
  depth.back().a *= per_word(x.arithmetic());
  return depth;
}

// If it has to be converted, or a block's depth would touch a new line of it at every step. With
// few columns, a copy is used too seldom to pay, provided that a block's rows share that line.
bool packs_a(const Contraction& x) {
  if (const int64_t per = per_word(x.arithmetic()); per > 1) {
    const bool is_stored = x.a.dtype == (per == 2 ? graph::DType::BFloat16 : graph::DType::UInt8);
    return !is_stored || x.depth.back().a != 1 || x.depth.back().size % per != 0;
  }
  if (!x.a.are_floats()) return true;
  if (x.rows.back().a == 1 && count_of(x.columns) <= kFewColumns) return false;
  return std::ranges::none_of(x.depth, [](const Loop& loop) { return std::abs(loop.a) <= 4; });
}

bool has_contiguous_rows(const Contraction& x) {
  if (packs_a(x)) return true;
  int64_t run = 1;
  for (size_t i = x.depth.size(); i-- > 0; run *= x.depth[i].size) {
    if (x.depth[i].a != run) return false;
  }
  return true;
}

// A few columns past a whole number of vectors, as of the 49 pixels of a 7 by 7 image, would leave
// most of one more vector idle.
int64_t count_dot_columns(const Contraction& x, int64_t columns, int64_t depth) {
  const MatrixKernels& matrices = kernels().matrices;
  const int64_t rest = columns % matrices.lanes;
  const bool gains =
      columns > matrices.lanes && rest <= matrices.most_dot_columns && depth >= kLeastDotDepth;
  return gains && x.arithmetic() == Arithmetic::Floats && has_contiguous_rows(x) ? rest : 0;
}

bool writes_directly(const Contraction& x) {
  return info(x.c.dtype).bytes == 4 && x.columns.size() == 1 && x.columns[0].c == 1;
}

// In cycles for a word.
double copy_cost(const Loops& along, const Loops& across, Stride stride) {
  const auto has_runs = [&](const Loops& loops) {
    return loops.back().*stride == 1 && (loops.size() == 1 || loops.back().size >= 16);
  };
  if (has_runs(along)) return 0.25;
  return has_runs(across) ? 0.5 : 1.5;
}

// Into how many parts each axis is cut, for the threads.
struct Division {
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t depth = 1;
  double cycles = std::numeric_limits<double>::infinity();
};

double cycles_of(const Contraction& x, Division parts, int64_t threads) {
  const int64_t lanes = kernels().matrices.lanes;
  const int64_t rows = divide_up(count_of(x.rows), parts.rows);
  const int64_t depth = divide_up(words_of(x), parts.depth);
  const int64_t unit = x.is_packed ? kernels().matrices.panel_width : 1;
  const int64_t share =
      std::min(count_of(x.columns), round_up(divide_up(count_of(x.columns), parts.columns), unit));
  const int64_t dots = parts.columns == 1 ? count_dot_columns(x, share, depth) : 0;
  const int64_t columns = round_up(share - dots, lanes) + 2 * dots;
  const auto times = [](int64_t count, double cost) { return static_cast<double>(count) * cost; };
  double cycles = times(rows * depth * columns / lanes, columns == lanes ? 0.75 : 0.5);
  cycles += times(rows * depth * divide_up(columns, kMostColumns),
                  packs_a(x) ? copy_cost(x.depth, x.rows, &Loop::a) : 0.1);
  cycles += times(depth * columns * divide_up(rows, kMostRows),
                  x.is_packed ? 0.1 : copy_cost(x.columns, x.depth, &Loop::b));
  if (parts.depth > 1) cycles += 4000 + times(rows * columns, 0.75);
  if (!writes_directly(x)) cycles += times(rows * columns, copy_cost(x.columns, x.rows, &Loop::c));
  return times(divide_up(count_of(x.batch) * parts.rows * parts.columns * parts.depth, threads),
               cycles);
}

Division divide(const Contraction& x, int64_t threads) {
  Division best;
  const int64_t most_depth = x.arithmetic() == Arithmetic::Quads ? 1 : words_of(x);
  const auto divisors = [](int64_t number, const auto& action) {
    for (int64_t divisor = 1; divisor <= number; ++divisor) {
      if (number % divisor == 0) action(divisor);
    }
  };
  divisors(threads, [&](int64_t depth) {
    divisors(threads / depth, [&](int64_t columns) {
      divisors(threads / depth / columns, [&](int64_t rows) {
        const double cycles = cycles_of(x, {rows, columns, depth}, threads);
        if (cycles < best.cycles && depth <= most_depth) best = {rows, columns, depth, cycles};
      });
    });
  });
  return best;
}

// One thread's part. It lives in that thread's memory.
class Blocks {
 public:
  void run(const Contraction& x, Range rows, Range columns, Range depth) {
    const int64_t width = kernels_.panel_width;
    first_listed_ = -1;
    // With few rows, each panel is prefetched while the last one is multiplied.
    const int64_t most_columns = x.is_packed && rows.count <= kFewRows ? width : kMostColumns;
    const int64_t most_depth =
        std::min(kMostDepth,
                 cached_floats() /
                     even_part(std::max<int64_t>(columns.count, 1), most_columns, width) / 16 * 16);
    rows.for_each_block(kMostRows, kStrip, [&](Range down) {
      list(x.rows, &Loop::a, down, a_rows_);
      list(x.rows, &Loop::c, down, c_rows_);
      columns.for_each_block(most_columns, width, [&](Range across) {
        if (!writes_directly(x)) list(x.columns, &Loop::c, across, c_columns_);
        depth.for_each_block(most_depth, 16, [&](Range inner) {
          run_block(x, down, across, inner, inner.first != depth.first,
                    inner.first + inner.count == depth.first + depth.count);
        });
      });
    });
  }

 private:
  template <size_t Count>
  using Table = std::array<int64_t, Count>;

  template <size_t Count>
  static void list(const Loops& loops, Stride stride, Range range, Table<Count>& table) {
    list_offsets(loops, stride, range.first, range.count, table.data());
  }

  void find_panels(const Contraction& x, Range across, Range inner, bool is_last,
                   BlockProduct& product) {
    const int64_t width = kernels_.panel_width;
    if (x.is_packed) {
      product.panel_step = words_of(x) * width;
      product.b = x.b.floats() + across.first / width * product.panel_step + inner.first * width;
      product.next_b =
          is_last ? divide_up(across.count, width) * product.panel_step - inner.first * width
                  : inner.count * width;
    } else {
      fill_panels({x.b, x.depth, x.columns}, inner, across, product.arithmetic, panels_.data(),
                  product.panel_step);
    }
  }

  // Copies some rows of `a`, whose depth is listed by element.
  Grid pack_strip(const Contraction& x, const BlockProduct& product, int64_t elements) {
    const Grid strip{strip_.data(), multiples<kStrip, kStripStep>(), multiples<kMostDepth, 1>()};
    kernels_.copy_words(product.a, strip, {product.extent.rows, elements}, product.arithmetic,
                        x.a.dtype == graph::DType::Int8);
    switch (product.arithmetic) {
      case Arithmetic::Pairs:
        return {strip.data, multiples<kStrip, 2 * kStripStep>(), multiples<kMostDepth, 2>()};
      case Arithmetic::Quads:
        return {strip.data, multiples<kStrip, 4 * kStripStep>(), multiples<kMostDepth, 4>()};
      default: return strip;
    }
  }

  // `inner` counts words.
  void run_block(const Contraction& x, Range down, Range across, Range inner, bool adds,
                 bool is_last) {
    const int64_t width = kernels_.panel_width;
    const int64_t per = per_word(x.arithmetic());
    const bool packs = packs_a(x);
    BlockProduct product{.arithmetic = x.arithmetic(),
                         .b = panels_.data(),
                         .panel_step = inner.count * width,
                         .depth = inner.count,
                         .adds = adds,
                         .copies_rows = !packs && x.depth.size() == 1 && x.depth[0].a == 1 &&
                                        x.rows.back().a % 512 == 0 && across.count >= 64,
                         .dot_columns = count_dot_columns(x, across.count, inner.count),
                         .zero = x.a.dtype == graph::DType::Int8 ? uint8_t{128} : x.zero};
    find_panels(x, across, inner, is_last, product);
    const Range elements{inner.first * per,
                         std::min(inner.count * per, count_of(x.depth) - inner.first * per)};
    if (std::exchange(first_listed_, inner.first) != inner.first) {
      list(packs ? x.depth : in_words(x), &Loop::a, packs ? elements : inner, a_depth_);
    }
    const bool is_direct = writes_directly(x);
    const int64_t step = packs ? kStrip : (is_direct ? kMostRows : 4 * kStrip);
    for (int64_t row = 0; row < down.count; row += step) {
      product.extent = {std::min(step, down.count - row), across.count};
      product.a = {x.a, &a_rows_[row], a_depth_.data()};
      if (packs) product.a = pack_strip(x, product, elements.count);
      if (is_direct) {
        product.c = x.c.floats() + across.first;
        product.c_rows = &c_rows_[row];
      } else {
        product.c = sums_.data();
        product.c_rows = multiples<kMostRows, kMostColumns + 16>() + (!adds && is_last ? 0 : row);
      }
      kernels_.multiply(product);
      if (is_direct || !is_last) continue;
      // A copy of floats keeps the bits of integers too.
      kernels_.copy({product.c, product.c_rows, multiples<kMostDepth, 1>()},
                    {per == 4 ? x.c.floats() : x.c, &c_rows_[row], c_columns_.data()},
                    product.extent);
    }
  }

  alignas(kCacheLine) std::array<float, (1 << 20) * 3 / 8 / 4> panels_;
  std::array<float, kStrip * kStripStep> strip_;
  std::array<float, kMostRows*(kMostColumns + 16)> sums_;
  Table<kMostRows> a_rows_;
  Table<kMostRows> c_rows_;
  Table<kMostColumns> c_columns_;
  Table<4 * kMostDepth> a_depth_;
  int64_t first_listed_;  // the word of the depth that `a_depth_` starts at
  const MatrixKernels& kernels_ = kernels().matrices;
};

// Into how many slices a part's rows are cut, for other threads to take. Each reads all of `b`.
int64_t count_slices(const Contraction& x, Division parts, int64_t threads) {
  if (threads == 1) return 1;
  const int64_t rows = count_of(x.rows) / parts.rows;
  const int64_t weights = words_of(x) * count_of(x.columns) / (parts.depth * parts.columns);
  const bool stays_in_cache = x.is_packed && weights <= cached_floats();
  // Each slice of a product of bytes multiplies one more row, for the zero point.
  const int64_t least = x.arithmetic() == Arithmetic::Quads ? 2 * kStrip : 12;
  return std::clamp<int64_t>(rows / (stays_in_cache ? least : 8 * kStrip), 1, 16);
}

// Each part of the depth has its own result, `c_step` after the last one's.
void run_parts(const Contraction& x, Division parts, int64_t threads, int64_t c_step) {
  const MatrixKernels& matrices = kernels().matrices;
  const int64_t slices = count_slices(x, parts, threads);
  const int64_t count = count_of(x.batch) * parts.depth * parts.rows * parts.columns;
  balance(count * slices, threads, [&](int64_t /*thread*/, int64_t begin, int64_t end) {
    auto* blocks = new (thread_memory(sizeof(Blocks))) Blocks;
    Contraction one = x;
    for (int64_t task = begin / slices; task * slices < end; ++task) {
      int64_t rest = task;
      const auto next = [&](int64_t size) { return std::exchange(rest, rest / size) % size; };
      const Range columns = Range::part(count_of(x.columns), next(parts.columns), parts.columns,
                                        x.is_packed ? matrices.panel_width : matrices.lanes);
      Range rows = Range::part(count_of(x.rows), next(parts.rows), parts.rows, 1);
      const auto bound = [&](int64_t slice) {
        const int64_t index = std::clamp<int64_t>(slice - task * slices, 0, slices);
        return Range::part(rows.count, index, slices, MatrixKernels::kRowsAtOnce).first;
      };
      rows = {rows.first + bound(begin), bound(end) - bound(begin)};
      const int64_t piece = next(parts.depth);
      const auto offset = [&](Stride stride) {
        int64_t found = 0;
        list_offsets(x.batch, stride, rest, 1, &found);
        return found;
      };
      one.a = x.a + offset(&Loop::a);
      one.b = x.b + offset(&Loop::b);
      one.c = x.c + offset(&Loop::c) + piece * c_step;
      blocks->run(one, rows, columns, Range::part(words_of(x), piece, parts.depth, 1));
    }
  });
}

void run_with_divided_depth(const Contraction& x, Division parts, int64_t threads) {
  Contraction dense = x;
  Loops rows = x.batch;
  rows.append(x.rows);
  Loops columns = x.columns;
  int64_t count = 1;
  for (Loops* loops : {&dense.columns, &dense.rows, &dense.batch}) {
    for (size_t i = loops->size(); i-- > 0; count *= (*loops)[i].size) (*loops)[i].c = count;
  }
  dense.columns = merged(dense.columns);
  const Workspace sums(count * parts.depth);
  dense.c = sums.data();
  run_parts(dense, parts, threads, count);

  int64_t stride = 1;
  for (Loops* loops : {&columns, &rows}) {
    for (size_t i = loops->size(); i-- > 0; stride *= (*loops)[i].size) (*loops)[i].a = stride;
  }
  const int64_t width = count_of(columns);
  share_out(count / width, threads_for(count * parts.depth), [&](int64_t begin, int64_t end) {
    float* total = sums.data() + begin * width;
    for (int64_t piece = 1; piece < parts.depth; ++piece) {
      kernels().matrices.add(total, total + piece * count, (end - begin) * width);
    }
    copy_rows(sums.data(), x.c, rows, columns, begin, end);
  });
}

void fill_with_zeros(const Contraction& x) {
  Loops rows = x.batch;
  rows.append(x.rows);
  Loops columns = x.columns;
  for (Loops* loops : {&rows, &columns}) {
    for (Loop& loop : *loops) loop.a = 0;
  }
  const float zero = 0;
  copy_in_parallel(&zero, x.c, rows, columns);
}

}  // namespace

Arithmetic Contraction::arithmetic() const {
  if (c.dtype == graph::DType::Int32) return Arithmetic::Quads;
  return is_packed ? arithmetic_of(b.dtype) : float_arithmetic(a.dtype, b.dtype);
}

void contract(Contraction x) {
  for (Loops* loops : {&x.batch, &x.rows, &x.columns, &x.depth}) *loops = merged(*loops);
  const int64_t results = count_of(x.batch) * count_of(x.rows) * count_of(x.columns);
  if (results == 0) return;
  if (count_of(x.depth) == 0) return fill_with_zeros(x);

  const int64_t threads = threads_for(static_cast<int64_t>(cycles_of(x, {}, 1)));
  Division parts = divide(x, threads);
  if (!x.is_packed && x.a.dtype != graph::DType::UInt8) {
    Contraction other = flipped(x);
    if (const Division better = divide(other, threads); better.cycles < parts.cycles) {
      parts = better;
      x = std::move(other);
    }
  }
  if (parts.depth > 1) return run_with_divided_depth(x, parts, threads);
  run_parts(x, parts, threads, 0);
}

}  // namespace torch_ort::runtime::cpu
