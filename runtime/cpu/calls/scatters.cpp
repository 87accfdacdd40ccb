#include "runtime/cpu/calls/scatters.h"

#include <ATen/ops/from_blob.h>

#include "runtime/aten/types.h"
#include "runtime/cpu/calls/loops.h"
#include "runtime/cpu/kernels/dispatch.h"

namespace torch_ort::runtime::cpu {
namespace {

constexpr int64_t kShortestRow = 8;
constexpr int64_t kFloatsPerLine = kCacheLine / sizeof(float);

// In each loop, `a` is the stride of the indices, `b` of the updates, and `c` of the result.
struct Scatter {
  Loops outer;
  Loop along;  // the indexed axis. Its `c` is the step for one index
  Loop inner{1};
};

// The axis that is innermost in the result's memory runs inside the indexed one.
Scatter arrange(Arrays arrays, int64_t axis) {
  const auto loop_of = [&](int64_t i) {
    return Loop{arrays[2].sizes[i], arrays[1].strides[i], arrays[2].strides[i],
                arrays[3].strides[i]};
  };
  Scatter loops{.along = loop_of(axis)};
  for (int64_t i = 0; i < arrays[2].rank(); ++i) {
    if (i != axis) loops.outer.push_back(loop_of(i));
  }
  follow(loops.outer, &Loop::c);
  loops.outer = merged(loops.outer);
  if (loops.outer.back().c < loops.along.c) loops.inner = loops.outer.pop_back_val();
  loops.outer = merged(loops.outer);
  return loops;
}

template <class T, bool Adds>
void scatter_plane(const Loop along, const Loop inner, const int64_t* indices, const T* updates,
                   T* result) {
  const auto put = [](T& element, T update) { element = Adds ? element + update : update; };
  if (inner.size == 1) {
    for (int64_t i = 0; i < along.size; ++i)
      put(result[indices[i * along.a] * along.c], updates[i * along.b]);
    return;
  }
  const bool has_rows = inner.a == 0 && inner.c == 1 && inner.size >= kShortestRow;
  for (int64_t i = 0; i < along.size; ++i, indices += along.a, updates += along.b) {
    T* row = result + *indices * along.c;
    if (has_rows && !Adds && inner.b == 0) {
      std::fill_n(row, inner.size, *updates);
    } else if (has_rows && !Adds && inner.b == 1) {
      std::copy_n(updates, inner.size, row);
    } else if (has_rows && inner.b == 1 && std::is_same_v<T, float>) {
      kernels().matrices.add(reinterpret_cast<float*>(row), reinterpret_cast<const float*>(updates),
                             inner.size);
    } else {
      for (int64_t j = 0; j < inner.size; ++j)
        put(result[indices[j * inner.a] * along.c + j * inner.c], updates[j * inner.b]);
    }
  }
}

// No two threads touch one element, so its updates come in the order of their indices.
template <class T, bool Adds>
void scatter_all(const Scatter& loops, Arrays arrays) {
  const int64_t planes = count_of(loops.outer);
  const int64_t threads = threads_for(planes * loops.along.size * (2 + loops.inner.size / 2));
  const int64_t parts = planes < threads ? threads : 1;
  share_out(planes * parts, threads, [&](int64_t item, int64_t end) {
    for (; item < end; ++item) {
      const Range range = Range::part(loops.inner.size, item % parts, parts, kFloatsPerLine);
      const auto start = [&](Stride stride) {
        int64_t offset = 0;
        list_offsets(loops.outer, stride, item / parts, 1, &offset);
        return offset + range.first * loops.inner.*stride;
      };
      if (range.count == 0) continue;
      Loop inner = loops.inner;
      inner.size = range.count;
      scatter_plane<T, Adds>(loops.along, inner,
                             static_cast<const int64_t*>(arrays[1].data.address) + start(&Loop::a),
                             static_cast<const T*>(arrays[2].data.address) + start(&Loop::b),
                             static_cast<T*>(arrays[3].data.address) + start(&Loop::c));
    }
  });
}

at::Tensor tensor_of(const Array& x) {
  return at::from_blob(x.data.address, x.sizes, x.strides, scalar_type(x.data.dtype));
}

}  // namespace

bool is_plain_scatter(const graph::Node& node) {
  const bool puts = node.find("reduction") == nullptr;
  return (node.type.dtype == graph::DType::Float32 || node.type.dtype == graph::DType::Int64) &&
         (puts || node.attribute<std::string>("reduction") == "add");
}

void scatter(const graph::Node& node, Arrays arrays) {
  const Array& result = arrays[3];
  if (arrays[0].data.address != result.data.address) tensor_of(result).copy_(tensor_of(arrays[0]));
  const Scatter loops = arrange(arrays, node.attribute<int64_t>("axis"));
  const bool adds = node.find("reduction") != nullptr;
  if (result.data.are_floats()) {
    (adds ? scatter_all<float, true> : scatter_all<float, false>)(loops, arrays);
  } else {  // unsigned, so that sums wrap
    (adds ? scatter_all<uint64_t, true> : scatter_all<uint64_t, false>)(loops, arrays);
  }
}

}  // namespace torch_ort::runtime::cpu
