#pragma once

#include <c10/core/Allocator.h>

#include <map>
#include <mutex>
#include <set>

namespace torch_ort::runtime::cuda {

// The memory of a dry run. Like PyTorch's CUDA allocator it keeps freed blocks and hands out the
// lowest that fits, so that addresses repeat and plans are replayed. A page that nothing touches
// costs nothing. It also knows which blocks hold no real values.
class DryMemory final : public c10::Allocator {
 public:
  static DryMemory& get();

  c10::DataPtr allocate(size_t bytes) override;
  void copy_data(void* to, const void* from, size_t bytes) const override;

  // Of the block around this address. A new block is real, and so is memory from elsewhere.
  bool is_real(const void* address);
  void set_real(const void* address, bool is_real);

 private:
  struct Block {
    size_t bytes;
    bool is_real;
  };

  static void release(void* address);
  Block* block_at(const void* address);

  std::mutex mutex_;
  std::map<const char*, Block> blocks_;
  std::map<size_t, std::set<char*>> free_;  // by size
};

}  // namespace torch_ort::runtime::cuda
