#pragma once

// What differs between the headers of the supported versions of PyTorch. See also float8.h.

#include <ATen/TensorMeta.h>

namespace torch_ort::aten_ops {

// The parameters of MetaBase::set_output_raw_strided after the options: a DimnameList up to the
// release that dropped named tensors, and nothing since.
template <class... Trailing>
struct SetOutputTail {};

template <class... Trailing>
SetOutputTail<Trailing...> set_output_tail(void (at::impl::MetaBase::*)(
    int64_t, at::IntArrayRef, at::IntArrayRef, at::TensorOptions, Trailing...));

using MetaSetOutputTail = decltype(set_output_tail(&at::impl::MetaBase::set_output_raw_strided));

}  // namespace torch_ort::aten_ops
