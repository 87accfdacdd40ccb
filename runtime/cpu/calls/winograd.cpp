#include "runtime/cpu/calls/winograd.h"

#include <atomic>

#include "runtime/cpu/calls/panels.h"
#include "runtime/cpu/kernels/dispatch.h"

namespace torch_ort::runtime::cpu {
namespace {

constexpr int64_t kMatrices = 16;
constexpr int64_t kFewestTiles = 12;  // for a thread, which reads all the filters
constexpr int64_t kMostPairs = 512 * 512;

// An odd number of lines, so that what lies this far apart does not compete for the cache.
int64_t spaced(int64_t floats) { return round_up(floats, 16) | 16; }

int64_t count_tiles(const Loops& rows) {
  return rows[0].size * divide_up(rows[1].size, 2) * divide_up(rows[2].size, 2);
}

bool fits(const Contraction& x) {
  const auto slides = [&](size_t axis) {
    return x.depth[axis].size == 3 && std::abs(x.depth[axis].a) == x.rows[axis + 1].a;
  };
  return x.rows.size() == 3 && count_of(x.batch) == 1 && slides(0) && slides(1) &&
         x.depth[2].a == 1 && x.columns[0].c == 1 && x.a.are_floats() && x.c.are_floats();
}

// One of the two sets of transforms is made first, and read by all threads. It is the smaller one.
bool shares_patches(const Contraction& x, int64_t threads) {
  return count_tiles(x.rows) < x.columns[0].size && x.columns[0].size >= threads * Panels::width();
}

// In multiplications for each pair of channels, as measured: a pixel takes 9 directly, and the
// transforms of patches, of products and of filters take the other three terms.
bool gains(const Contraction& x, int64_t threads) {
  const int64_t inputs = x.depth[2].size;
  const int64_t outputs = x.columns[0].size;
  const int64_t tiles = count_tiles(x.rows);
  if (inputs * outputs == 0 || inputs * outputs > kMostPairs) return false;
  if (tiles < kFewestTiles * (shares_patches(x, threads) ? 1 : threads)) return false;
  return tiles * (16 + 215 / inputs + 215 / outputs) + 300 < 8 * count_of(x.rows);
}

// The 16 matrices on one side of a transform.
struct Stack {
  Stack(int64_t rows, int64_t row_step)
      : row_step(row_step), step(spaced(rows * row_step)), memory(kMatrices * step) {}

  float* at(int64_t matrix, int64_t row = 0) const {
    return memory.data() + matrix * step + row * row_step;
  }

  int64_t row_step;
  int64_t step;
  Workspace memory;
};

// Both ways to run return false if a filter has a zero, or a result is not finite.
class Tiles {
 public:
  explicit Tiles(Contraction given)
      : x_(std::move(given)),
        tiles_(count_tiles(x_.rows)),
        inputs_(x_.depth[2].size),
        outputs_(x_.columns[0].size) {
    // The taps of a gradient go backward over the image.
    for (Loop& taps : std::span(x_.depth).first(2)) {
      if (taps.a >= 0) continue;
      x_.a += 2 * std::exchange(taps.a, -taps.a);
      x_.b += 2 * std::exchange(taps.b, -taps.b);
    }
  }

  bool run_by_tiles(int64_t threads) const {
    const int64_t panels = divide_up(outputs_, width_);
    const Stack filters(panels, inputs_ * width_);
    const auto transform = [&](Range own) {
      for (int64_t panel = own.first; panel < own.first + own.count; ++panel) {
        if (!transform_filters(panel, {0, inputs_}, filters, panel)) return false;
      }
      return true;
    };
    return all_of(panels, threads_for(panels * inputs_ * width_ * 4), transform) &&
           all_of(tiles_, threads, [&](Range tiles) { return run_tiles(tiles, filters); });
  }

  bool run_by_panels(int64_t threads) const {
    const Stack patches(tiles_, spaced(inputs_));
    share_out(tiles_, threads, [&](int64_t begin, int64_t end) {
      transform_patches({begin, end - begin}, patches, begin);
    });
    return all_of(divide_up(outputs_, width_), threads,
                  [&](Range panels) { return run_panels(panels, patches); });
  }

  // Nearly always, the first few weights of each filter show that it has both signs.
  bool has_filter_of_one_sign() const {
    for (int64_t output = 0; output < outputs_; ++output) {
      const bool is_negative = weight(output, 0, 0) < 0;
      int64_t i = 1;
      while (i < 9 * inputs_ && (weight(output, i / inputs_, i % inputs_) < 0) == is_negative) ++i;
      if (i == 9 * inputs_) return true;
    }
    return false;
  }

 private:
  float weight(int64_t output, int64_t tap, int64_t input) const {
    if (x_.is_packed) return packed_tap(output / width_, tap, input)[output % width_];
    const Elements source = x_.b + output * x_.columns[0].b + tap / 3 * x_.depth[0].b +
                            tap % 3 * x_.depth[1].b + input * x_.depth[2].b;
    if (source.are_floats()) return *source.floats();
    float wide = 0;
    copy_rows(source, &wide, {{1, 0, 0, 0}}, {{1, 1, 0, 1}}, 0, 1);
    return wide;
  }

  static bool all_of(int64_t count, int64_t threads, c10::function_ref<bool(Range)> work) {
    std::atomic<bool> holds = true;
    share_out(count, threads, [&](int64_t begin, int64_t end) {
      if (!work({begin, end - begin})) holds = false;
    });
    return holds;
  }

  bool run_tiles(Range tiles, const Stack& filters) const {
    constexpr int64_t kMostFloats = 4 << 10;  // of one matrix of patches and one of products
    const int64_t most = std::clamp<int64_t>(kMostFloats / (inputs_ + outputs_) / 6 * 6, 30, 96);
    const Stack patches(most, spaced(inputs_));
    const Stack products(most + 1, round_up(outputs_, 16));
    bool is_finite = true;
    tiles.for_each_block(most, MatrixKernels::kRowsAtOnce, [&](Range block) {
      transform_patches(block, patches, 0);
      for (int64_t k = 0; k < kMatrices; ++k) {
        Panels(filters.at(k), inputs_, outputs_)
            .multiply({{patches.at(k), patches.row_step},
                       {products.at(k), products.row_step},
                       block.count,
                       /*adds=*/false,
                       /*upcoming=*/filters.at((k + 1) % kMatrices)});
      }
      is_finite &= write_pixels(block, {0, outputs_}, products);
    });
    return is_finite;
  }

  // A filter's transform is used at once, and never leaves the core's cache.
  bool run_panels(Range panels, const Stack& patches) const {
    const int64_t most = cached_floats() / (kMatrices * width_) / 8 * 8;
    const Stack filters(1, most * width_);
    const Stack products(tiles_ + 1, width_);
    bool has_no_zeros = true;
    for (int64_t panel = panels.first; panel < panels.first + panels.count; ++panel) {
      const Range outputs{panel * width_, std::min(width_, outputs_ - panel * width_)};
      Range{0, inputs_}.for_each_block(most, 8, [&](Range inputs) {
        has_no_zeros = has_no_zeros && transform_filters(panel, inputs, filters, 0);
        if (!has_no_zeros) return;
        const int64_t next_input = (inputs.first + inputs.count) % inputs_;
        const int64_t next_panel = next_input == 0 ? panel + 1 : panel;
        for (int64_t k = 0; k < kMatrices; ++k) {
          Panels(filters.at(k), inputs.count, outputs.count)
              .multiply({{patches.at(k) + inputs.first, patches.row_step},
                         {products.at(k), products.row_step},
                         tiles_,
                         /*adds=*/inputs.first != 0,
                         /*upcoming=*/x_.is_packed && k < 9 ? packed_tap(next_panel, k, next_input)
                                                            : nullptr});
        }
      });
      if (!has_no_zeros || !write_pixels({0, tiles_}, outputs, products)) return false;
    }
    return true;
  }

  // Returns false if one of the weights is 0. The columns that pad the last panel are.
  bool transform_filters(int64_t panel, Range inputs, const Stack& to, int64_t row) const {
    const int64_t count = inputs.count * width_;
    const float* taps =
        x_.is_packed ? packed_tap(panel, 0, inputs.first) : pack(panel * width_, inputs);
    const int64_t zeros = kernels_.from_filters(taps, x_.is_packed ? inputs_ * width_ : count,
                                                count, to.at(0, row), to.step);
    return zeros == 9 * inputs.count * std::max<int64_t>((panel + 1) * width_ - outputs_, 0);
  }

  void transform_patches(Range tiles, const Stack& to, int64_t row) const {
    for (int64_t i = 0; i < tiles.count; ++i) {
      kernels_.from_patch(patch_of(tiles.first + i), inputs_, to.at(0, row + i), to.step);
    }
  }

  // `products` has a row to spare, which takes the pixels that are not on the image.
  bool write_pixels(Range tiles, Range outputs, const Stack& products) const {
    bool is_finite = true;
    for (int64_t i = 0; i < tiles.count; ++i) {
      is_finite &= kernels_.to_pixels(
          products.at(0, i), products.step, outputs.count,
          corners_of(tiles.first + i, outputs.first, products.at(0, tiles.count)));
    }
    return is_finite;
  }

  const float* packed_tap(int64_t panel, int64_t tap, int64_t input) const {
    return x_.b.floats() + ((panel * 9 + tap) * inputs_ + input) * width_;
  }

  // Some inputs of one panel, as a frozen weight has them.
  const float* pack(int64_t first, Range inputs) const {
    const int64_t columns = std::min(width_, outputs_ - first);
    const int64_t count = inputs.count * width_;
    auto* panel = static_cast<float*>(thread_memory(9 * count * 4));
    if (columns < width_) std::fill_n(panel, 9 * count, 0.0F);
    Loops rows{{3, x_.depth[0].b, 0, 3 * count},
               {3, x_.depth[1].b, 0, count},
               {inputs.count, x_.depth[2].b, 0, width_}};
    Elements source = x_.b + first * x_.columns[0].b + inputs.first * x_.depth[2].b;
    Elements target = panel;
    for (Loop& loop : rows) {
      if (loop.a >= 0) continue;
      source += (loop.size - 1) * std::exchange(loop.a, -loop.a);
      target += (loop.size - 1) * std::exchange(loop.c, -loop.c);
    }
    follow(rows, &Loop::a);
    copy_rows(source, target, rows, {{columns, x_.columns[0].b, 0, 1}}, 0, 9 * inputs.count);
    return panel;
  }

  // Where a tile starts, and how many of its pixels are on the image.
  struct Place {
    int64_t offset;
    int64_t height;
    int64_t width;
  };

  Place place_of(int64_t tile, Stride stride) const {
    const Loops& rows = x_.rows;
    const auto [line, column] = std::div(tile, divide_up(rows[2].size, 2));
    const auto [sample, row] = std::div(line, divide_up(rows[1].size, 2));
    return {sample * rows[0].*stride + 2 * (row * rows[1].*stride + column * rows[2].*stride),
            std::min<int64_t>(2, rows[1].size - 2 * row),
            std::min<int64_t>(2, rows[2].size - 2 * column)};
  }

  // What lies past the image reaches no pixel that is kept, so its neighbour stands in for it.
  WinogradKernels::Patch patch_of(int64_t tile) const {
    const auto [offset, height, width] = place_of(tile, &Loop::a);
    WinogradKernels::Patch patch;
    for (int64_t i = 0; i < 16; ++i) {
      patch[i] = x_.a.floats() + offset + std::min(i / 4, height + 1) * x_.rows[1].a +
                 std::min(i % 4, width + 1) * x_.rows[2].a;
    }
    return patch;
  }

  WinogradKernels::Corners corners_of(int64_t tile, int64_t channel, float* unused) const {
    const auto [offset, height, width] = place_of(tile, &Loop::c);
    WinogradKernels::Corners corners;
    for (int64_t i = 0; i < 4; ++i) {
      corners[i] = i / 2 < height && i % 2 < width ? x_.c.floats() + offset + channel +
                                                         i / 2 * x_.rows[1].c + i % 2 * x_.rows[2].c
                                                   : unused;
    }
    return corners;
  }

  const WinogradKernels& kernels_ = kernels().winograd;
  const int64_t width_ = Panels::width();
  Contraction x_;
  int64_t tiles_;
  int64_t inputs_;
  int64_t outputs_;
};

}  // namespace

bool contract_by_winograd(const Contraction& x) {
  if (!fits(x)) return false;
  const int64_t threads = threads_for(count_tiles(x.rows) * x.depth[2].size * x.columns[0].size);
  if (!gains(x, threads)) return false;
  const Tiles tiles(x);
  if (tiles.has_filter_of_one_sign()) return false;
  return shares_patches(x, threads) ? tiles.run_by_panels(threads) : tiles.run_by_tiles(threads);
}

}  // namespace torch_ort::runtime::cpu
