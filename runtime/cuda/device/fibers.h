#pragma once

#include <functional>

namespace torch_ort::runtime::cuda {

// Runs the threads of one block as fibers. `select(i)` is called whenever thread i is about to go
// on, and `body` once on each. A warp gets as far ahead of the others as it can, so a missing
// barrier shows. Threads that would deadlock a GPU are an error. One block runs at a time.
void run_block(int threads, const std::function<void(int)>& select,
               const std::function<void()>& body);

// For `body` to call.
void sync_warp();
void sync_block();

}  // namespace torch_ort::runtime::cuda
