#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace torch_ort::graph {

enum class OpKind : uint8_t {
  Leaf,         // has no inputs
  Elementwise,  // broadcasts its inputs
  View,         // rearranges one input
  Indexing,     // each element is found by index arithmetic
  Assembly,     // is put together from pieces
  Reduction,    // over the attribute "axes", which stay as axes of size 1
  Composite,    // a standard op that also has a body of simpler ones (functions.h)
  Function,     // an op that ONNX lacks, defined by its body (functions.h)
  Library,      // is left to a tuned kernel
};

// The ops of a graph. Each has one result and, unless noted, is the ONNX op of the same name. Where
// ONNX is silent about NaN and infinity, they behave as in PyTorch. Integer Div and Mod are never
// given a divisor of 0, nor the lowest integer with a divisor of -1.
#define TORCH_ORT_GRAPH_OPS(X)                                                              \
  X(Input, Leaf)    /* a buffer */                                                          \
  X(Scalar, Leaf)   /* an int64 or float64 that is passed by value */                       \
  X(Constant, Leaf) /* one number */                                                        \
  X(Size, Leaf)     /* a Dim as an int64 value */                                           \
  X(Identity, Elementwise)                                                                  \
  X(Cast, Elementwise)                                                                      \
  X(Abs, Elementwise)                                                                       \
  X(Neg, Elementwise)                                                                       \
  X(Exp, Elementwise)                                                                       \
  X(Log, Elementwise)                                                                       \
  X(Sqrt, Elementwise)                                                                      \
  X(Sin, Elementwise)                                                                       \
  X(Cos, Elementwise)                                                                       \
  X(Atan, Elementwise)                                                                      \
  X(Tanh, Elementwise)                                                                      \
  X(Erf, Elementwise)                                                                       \
  X(Floor, Elementwise)                                                                     \
  X(Ceil, Elementwise)                                                                      \
  X(Round, Elementwise)                                                                     \
  X(Relu, Elementwise)                                                                      \
  X(IsNaN, Elementwise)                                                                     \
  X(Not, Elementwise)                                                                       \
  X(BitwiseNot, Elementwise)                                                                \
  X(Add, Elementwise)                                                                       \
  X(Sub, Elementwise)                                                                       \
  X(Mul, Elementwise)                                                                       \
  X(Div, Elementwise)                                                                       \
  X(Mod, Elementwise) /* with fmod=1 */                                                     \
  X(Pow, Elementwise)                                                                       \
  X(Max, Elementwise)                                                                       \
  X(Min, Elementwise)                                                                       \
  X(And, Elementwise)                                                                       \
  X(Or, Elementwise)                                                                        \
  X(Xor, Elementwise)                                                                       \
  X(BitwiseAnd, Elementwise)                                                                \
  X(BitwiseOr, Elementwise)                                                                 \
  X(BitwiseXor, Elementwise)                                                                \
  X(Equal, Elementwise)                                                                     \
  X(Less, Elementwise)                                                                      \
  X(LessOrEqual, Elementwise)                                                               \
  X(Where, Elementwise)                                                                     \
  X(Guard, Elementwise) /* a Where that fails a check if its condition is false */          \
  X(Reshape, View)                                                                          \
  X(Transpose, View)                                                                        \
  X(Slice, View) /* on all axes, within bounds, with positive steps */                      \
  X(Expand, View)                                                                           \
  X(Range, Indexing)  /* from 0 in steps of 1 */                                            \
  X(Gather, Indexing) /* indices are in range and not negative, here and below */           \
  X(GatherElements, Indexing)                                                               \
  X(Put, Assembly) /* in plans: a ScatterElements whose indices cannot repeat */            \
  X(Concat, Assembly)                                                                       \
  X(ReduceSum, Reduction)                                                                   \
  X(ReduceProd, Reduction)                                                                  \
  X(ReduceMax, Reduction)                                                                   \
  X(ReduceMin, Reduction)                                                                   \
  X(ArgMax, Reduction)                                                                      \
  X(ArgMin, Reduction)                                                                      \
  X(Softmax, Composite)                                                                     \
  X(LogSoftmax, Composite)                                                                  \
  X(LayerNormalization, Composite)                                                          \
  X(BatchNormalization, Composite)                                                          \
  X(Gelu, Composite)                                                                        \
  X(Attention, Function) /* this and the next are in attention.h */                         \
  X(AttentionGrad, Function)                                                                \
  X(Recurrence, Function) /* this and the next are in recurrence.h */                       \
  X(RecurrenceGrad, Function)                                                               \
  X(Extra, Library) /* a further result of the function that is its input */                \
  X(StridedWrite, Function)                                                                 \
  X(Philox, Function) /* uniform float32 in [0, 1), from a seed and an offset */            \
  X(ConvGradInput, Function)                                                                \
  X(ConvGradWeight, Function)                                                               \
  X(MaxPoolWithIndices, Function) /* this and the next are in pooling.h */                  \
  X(MaxPoolGrad, Function)                                                                  \
  X(IntMatMul, Function) /* this and the next three are in products.h */                    \
  X(Int4MatMul, Function)                                                                   \
  X(ScaledMatMul, Function)                                                                 \
  X(GroupedMatMul, Function)                                                                \
  X(QuantizedMatMul, Function) /* this and the next are in quantized.h */                   \
  X(IntConv, Function)                                                                      \
  X(BagSums, Function) /* in bags.h */                                                      \
  X(Aten, Function)    /* a whole call of one of PyTorch's ops; aten_call.h */              \
  X(Onnx, Library)     /* only on the way to a file: any other op of ONNX's; onnx_node.h */ \
  X(Panels, Library)   /* in plans: a weight as a target packs it; plan/freezing.h */       \
  X(MatMul, Library)                                                                        \
  X(Gemm, Library)                                                                          \
  X(Conv, Library)                                                                          \
  X(MaxPool, Library) /* only in a body */                                                  \
  X(TopK, Library)    /* its indices; NaN is the greatest */                                \
  X(CumSum, Library)                                                                        \
  X(ConvTranspose, Library) /* only in a body */                                            \
  X(ScatterElements, Library)

enum class Op : uint8_t {
#define TORCH_ORT_ENUMERATOR(name, kind) name,
  TORCH_ORT_GRAPH_OPS(TORCH_ORT_ENUMERATOR)
#undef TORCH_ORT_ENUMERATOR
};

struct OpInfo {
  std::string_view name;
  OpKind kind;
};

inline constexpr std::array kOpInfo{
#define TORCH_ORT_INFO(name, kind) OpInfo{#name, OpKind::kind},
    TORCH_ORT_GRAPH_OPS(TORCH_ORT_INFO)
#undef TORCH_ORT_INFO
};

constexpr std::string_view name_of(Op op) { return kOpInfo.at(static_cast<size_t>(op)).name; }
constexpr OpKind kind_of(Op op) { return kOpInfo.at(static_cast<size_t>(op)).kind; }

// Whether the result is bool, whatever the operands are.
constexpr bool is_predicate(Op op) {
  return op == Op::Equal || op == Op::Less || op == Op::LessOrEqual || op == Op::IsNaN;
}

}  // namespace torch_ort::graph
