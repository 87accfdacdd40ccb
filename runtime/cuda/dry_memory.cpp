#include "runtime/cuda/dry_memory.h"

#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <bit>

namespace torch_ort::runtime::cuda {

DryMemory& DryMemory::get() {
  static auto* instance = new DryMemory();  // tensors may outlive any static object
  return *instance;
}

c10::DataPtr DryMemory::allocate(size_t bytes) {
  // A GPU's allocator serves a length that creeps up from the blocks that it has, and so must this.
  const size_t granule = std::max<size_t>(std::bit_floor(bytes) / 2, 512);
  const size_t size = std::max<size_t>((bytes + granule - 1) / granule, 1) * granule;
  const std::lock_guard lock(mutex_);
  std::set<char*>& spare = free_[size];
  char* address = spare.empty() ? static_cast<char*>(c10::alloc_cpu(size))
                                : spare.extract(spare.begin()).value();
  blocks_[address] = {size, /*is_real=*/true};
  return {address, address, release, c10::kCPU};
}

void DryMemory::release(void* address) {
  DryMemory& memory = get();
  const std::lock_guard lock(memory.mutex_);
  memory.free_[memory.block_at(address)->bytes].insert(static_cast<char*>(address));
}

void DryMemory::copy_data(void* to, const void* from, size_t bytes) const {
  default_copy_data(to, from, bytes);
}

DryMemory::Block* DryMemory::block_at(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  const auto after = blocks_.upper_bound(byte);
  if (after == blocks_.begin()) return nullptr;
  auto& [start, block] = *std::prev(after);
  return byte < start + block.bytes ? &block : nullptr;
}

bool DryMemory::is_real(const void* address) {
  const std::lock_guard lock(mutex_);
  const Block* block = block_at(address);
  return block == nullptr || block->is_real;
}

void DryMemory::set_real(const void* address, bool is_real) {
  const std::lock_guard lock(mutex_);
  if (Block* block = block_at(address)) block->is_real = is_real;
}

}  // namespace torch_ort::runtime::cuda
