#pragma once

// Convolutions of 3 by 3 taps with a stride of 1, by Winograd's F(2x2, 3x3). A tile of 2 by 2
// pixels takes 16 multiplications for each pair of channels, and not 36. Larger tiles would save
// more, but round worse than the plain sum does.
//
// The filters are transformed at each call, so they need no copy that stays, and may change.
//
// A pixel's rounding error depends on its whole patch, and on its filter's other taps. So a filter
// with zeros would leak what it masks, and one of one sign could give a sum of the other sign.
// Those are left to the plain sum.

#include "runtime/cpu/calls/contraction.h"

namespace torch_ort::runtime::cpu {

// The rows of `x` are (batch, height, width), and its depth is (taps, taps, channels). Returns
// false if `x` is still to be computed: it is of another kind, would gain nothing, has such a
// filter, or has a result that is not finite, since the transforms turn infinity into NaN.
bool contract_by_winograd(const Contraction& x);

}  // namespace torch_ort::runtime::cpu
