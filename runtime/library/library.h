#pragma once

// The ops that ATen computes: on a GPU with cuBLAS, cuDNN and its fused attention kernels.

#include "runtime/library/family.h"

namespace torch_ort::runtime::library {

inline Family all_families(Hardware hardware) {
  Family all;
  for (const Family& family : {products(hardware), convolutions(hardware), indexing(),
                               recurrences(hardware), attention(hardware), aten_calls(hardware)}) {
    all.insert(all.end(), family.begin(), family.end());
  }
  return all;
}

inline std::vector<plan::LibraryOp> ops_on(Hardware hardware) {
  std::vector<plan::LibraryOp> ops;
  for (Entry& entry : all_families(hardware)) ops.push_back(std::move(entry.planning));
  return ops;
}

// Only what is accepted differs with the hardware, and not how it is called.
inline const Entry* find_entry(graph::Op op) {
  static const Family* const entries = new Family(all_families({}));
  for (const Entry& entry : *entries) {
    if (entry.planning.op == op) return &entry;
  }
  return nullptr;
}

}  // namespace torch_ort::runtime::library
