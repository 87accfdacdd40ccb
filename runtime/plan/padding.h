#pragma once

#include <optional>

#include "runtime/graph/builder.h"

namespace torch_ort::runtime::plan {

// A rewriter. cuBLAS is several times slower on half-precision matrices whose rows are not whole
// 16-byte vectors, as with most vocabularies, so a large product of those is padded with zeros.
std::optional<graph::Value> pad_product(graph::Builder& g, const graph::Node& node,
                                        const graph::Values& inputs);

}  // namespace torch_ort::runtime::plan
