#include "runtime/cpu/calls/turns.h"

#include <algorithm>

namespace torch_ort::runtime::cpu {
namespace {

// With fewer rows, a product takes as long as reading the weight.
constexpr int64_t kFewestRows = 4;

}  // namespace

Turns::Turns(const Array& weight, int64_t steps, int64_t batch, bool is_backward)
    : batch_(batch), hidden_(weight.sizes[1]), is_backward_(is_backward) {
  const int64_t width = weight.sizes[0];
  const int64_t cycles = std::max(batch, kFewestRows) * width * hidden_ / 16;
  const int64_t most_sample_parts = std::max<int64_t>(batch / kFewestRows, 1);
  const int64_t threads = threads_for(cycles);
  unit_parts_ =
      std::min({std::max(width * hidden_ / (2 * cached_floats()) + 1, threads / most_sample_parts),
                threads, divide_up(hidden_, Panels::width())});
  sample_parts_ = std::min(most_sample_parts,
                           unit_parts_ == 1 ? threads_for(steps * cycles) : threads / unit_parts_);
  piece_width_ = unit_parts_ == 1 ? width : hidden_;

  const auto [depth, columns] =
      is_backward ? std::pair(piece_width_, hidden_) : std::pair(hidden_, piece_width_);
  const int64_t floats = Panels::floats_for(depth, columns);
  memory_.emplace(width / piece_width_ * floats);
  for (int64_t i = 0; i < width / piece_width_; ++i) {
    const Matrix piece =
        Matrix{weight.data, weight.strides[0], weight.strides[1]}.from_row(i * piece_width_);
    pieces_.emplace_back(memory_->data() + i * floats, depth, columns)
        .fill(is_backward ? piece : piece.transposed());
  }
}

Turns::Share Turns::share_at(int64_t index) const {
  return {Range::part(batch_, index / unit_parts_, sample_parts_, 1),
          Range::part(hidden_, index % unit_parts_, unit_parts_, Panels::width())};
}

void Turns::run(int64_t turns, c10::function_ref<void(int64_t, Share)> work) const {
  const int64_t shares = sample_parts_ * unit_parts_;
  Range{0, turns}.for_each_block(unit_parts_ == 1 ? turns : 1, 1, [&](Range together) {
    share_out(shares, shares, [&](int64_t index, int64_t end) {
      for (; index < end; ++index) {
        for (int64_t i = 0; i < together.count; ++i) work(together.first + i, share_at(index));
      }
    });
  });
}

void Turns::multiply(int64_t turn, Share share, Matrix outputs, Matrix sums) const {
  const auto [first, rows] = share.samples;
  const int64_t count = std::ssize(pieces_);
  for (int64_t i = 0; i < count; ++i) {
    // A turn starts with the piece that the last one ended with, which is still in the cache.
    const int64_t piece = turn % 2 == 0 ? i : count - 1 - i;
    const Matrix own = sums.from_row(first).transposed().from_row(piece * hidden_).transposed();
    if (is_backward_) {
      pieces_[piece].multiply({own, outputs.from_row(first), rows, /*adds=*/true}, piece_width_,
                              share.units);
    } else {
      pieces_[piece].multiply({outputs.from_row(first), own, rows}, hidden_,
                              count == 1 ? Range{0, piece_width_} : share.units);
    }
  }
}

}  // namespace torch_ort::runtime::cpu
