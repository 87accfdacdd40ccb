#pragma once

#include <cstdint>
#include <tuple>

namespace torch_ort::backend {

// The `blocks` and `block_rows` of the op `head_loss`, for this many rows that are not ignored.
std::tuple<int64_t, int64_t> choose_head_blocks(int64_t live_rows, int64_t features,
                                                int64_t item_bytes);

}  // namespace torch_ort::backend
