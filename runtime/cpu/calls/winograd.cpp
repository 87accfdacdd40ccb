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

// In multiplications for each pair of channels, as measured: a pixel takes 9 directly, and the
// transforms of patches, of products and of filters take the other three terms.
bool gains(const Contraction& x, int64_t threads) {
  const int64_t inputs = x.depth[2].size;
  const int64_t outputs = x.columns[0].size;
  const int64_t tiles = count_tiles(x.rows);
  if (inputs * outputs == 0 || inputs * outputs > kMostPairs || tiles < kFewestTiles * threads) {
    return false;
  }
  return tiles * (16 + 215 / inputs + 215 / outputs) + 300 < 8 * count_of(x.rows);
}

class Tiles {
 public:
  explicit Tiles(Contraction given)
      : x_(std::move(given)),
        inputs_(x_.depth[2].size),
        outputs_(x_.columns[0].size),
        filter_step_(spaced(Panels::floats_for(inputs_, outputs_))),
        filters_(kMatrices * filter_step_) {
    // The taps of a gradient go backward over the image.
    for (Loop& taps : std::span(x_.depth).first(2)) {
      if (taps.a > 0) continue;
      x_.a += 2 * std::exchange(taps.a, -taps.a);
      x_.b += 2 * std::exchange(taps.b, -taps.b);
    }
  }

  void transform_filters() const {
    const int64_t width = Panels::width();
    const int64_t count = inputs_ * width;
    const int64_t panels = divide_up(outputs_, width);
    share_out(panels, threads_for(panels * count * 4), [&](int64_t panel, int64_t end) {
      for (; panel < end; ++panel) {
        const float* taps = x_.is_packed ? x_.b.floats() + panel * 9 * count : pack(panel * width);
        kernels_.from_filters(taps, count, filters_.data() + panel * count, filter_step_);
      }
    });
  }

  // Returns whether the results are finite.
  bool run(Range tiles) const {
    constexpr int64_t kMostFloats = 4 << 10;  // of one matrix of patches and one of products
    const int64_t most = std::clamp<int64_t>(kMostFloats / (inputs_ + outputs_) / 6 * 6, 30, 96);
    const int64_t patch_row = spaced(inputs_);
    const int64_t product_row = round_up(outputs_, 16);
    const int64_t patch_step = spaced(most * patch_row);
    const int64_t product_step = spaced(most * product_row);
    const Workspace memory(kMatrices * (patch_step + product_step) + outputs_);
    float* patches = memory.data();
    float* products = patches + kMatrices * patch_step;
    float* unused_pixel = products + kMatrices * product_step;
    bool is_finite = true;
    tiles.for_each_block(most, MatrixKernels::kRowsAtOnce, [&](Range block) {
      for (int64_t i = 0; i < block.count; ++i) {
        kernels_.from_patch(patch_of(block.first + i), inputs_, patches + i * patch_row,
                            patch_step);
      }
      for (int64_t k = 0; k < kMatrices; ++k) {
        Panels(filters_.data() + k * filter_step_, inputs_, outputs_)
            .multiply({{patches + k * patch_step, patch_row},
                       {products + k * product_step, product_row},
                       block.count,
                       /*adds=*/false,
                       /*fetches_ahead=*/true});
      }
      for (int64_t i = 0; i < block.count; ++i) {
        is_finite &= kernels_.to_pixels(products + i * product_row, product_step, outputs_,
                                        corners_of(block.first + i, unused_pixel));
      }
    });
    return is_finite;
  }

 private:
  // One panel, as a frozen weight has it.
  const float* pack(int64_t first) const {
    const int64_t width = Panels::width();
    const int64_t columns = std::min(width, outputs_ - first);
    auto* panel = static_cast<float*>(thread_memory(9 * inputs_ * width * 4));
    if (columns < width) std::fill_n(panel, 9 * inputs_ * width, 0.0F);
    Loops rows{{3, x_.depth[0].b, 0, 3 * inputs_ * width},
               {3, x_.depth[1].b, 0, inputs_ * width},
               {inputs_, x_.depth[2].b, 0, width}};
    Elements source = x_.b + first * x_.columns[0].b;
    Elements target = panel;
    for (Loop& loop : rows) {
      if (loop.a >= 0) continue;
      source += (loop.size - 1) * std::exchange(loop.a, -loop.a);
      target += (loop.size - 1) * std::exchange(loop.c, -loop.c);
    }
    follow(rows, &Loop::a);
    copy_rows(source, target, rows, {{columns, x_.columns[0].b, 0, 1}}, 0, 9 * inputs_);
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

  WinogradKernels::Corners corners_of(int64_t tile, float* unused) const {
    const auto [offset, height, width] = place_of(tile, &Loop::c);
    WinogradKernels::Corners corners;
    for (int64_t i = 0; i < 4; ++i) {
      corners[i] = i / 2 < height && i % 2 < width
                       ? x_.c.floats() + offset + i / 2 * x_.rows[1].c + i % 2 * x_.rows[2].c
                       : unused;
    }
    return corners;
  }

  const WinogradKernels& kernels_ = kernels().winograd;
  Contraction x_;
  int64_t inputs_;
  int64_t outputs_;
  int64_t filter_step_;
  Workspace filters_;
};

}  // namespace

bool contract_by_winograd(const Contraction& x) {
  if (!fits(x)) return false;
  const int64_t count = count_tiles(x.rows);
  const int64_t threads = threads_for(count * x.depth[2].size * x.columns[0].size);
  if (!gains(x, threads)) return false;
  const Tiles tiles(x);
  tiles.transform_filters();
  std::atomic<bool> is_finite = true;
  share_out(count, threads, [&](int64_t begin, int64_t end) {
    if (!tiles.run({begin, end - begin})) is_finite = false;
  });
  return is_finite;
}

}  // namespace torch_ort::runtime::cpu
