#pragma once

// The innermost loops. simd/ is compiled once for each instruction set, and has a table for each.

#include <span>

#include "runtime/cpu/kernels/elements.h"
#include "runtime/cpu/kernels/instruction.h"
#include "runtime/graph/code_format.h"
#include "runtime/graph/dtype.h"
#include "runtime/graph/op.h"

namespace torch_ort::runtime::cpu {

// The type in which a tile holds a value.
constexpr graph::DType register_type(graph::DType dtype) {
  return dtype < graph::DType::Int32 ? graph::DType::Int32 : compute_type(dtype);
}

// A bit for each operand that has one element for a whole row.
using Repeated = unsigned;

// outer(inner(a, b), c), or outer(c, inner(a, b)).
struct Pair {
  graph::Op inner;
  graph::Op outer;
  bool inner_is_second;
};

enum class Activation : uint8_t {
  Relu,
  LeakyRelu,  // its parameter is the slope
  Clamp,      // its parameters are the two bounds
  HardSwish,  // x * (clamp(x + 3, 0, 6) / 6)
  Silu,       // x / (1 + exp(-x))
  Gelu,       // 0.5 * x * (1 + erf(x / sqrt(2)))
};

// Whether a load or a store adds its first operand to its position. With offsets per element, a
// third operand may have more per row.
enum class Offsets : uint8_t { None, PerRow, PerElement };

// Accumulators are float64 or int64, and those of ArgMax and ArgMin have an index too.
struct Reducer {
  static constexpr int64_t kMostBytes = 16;

  Run start;
  Run accumulate;  // its operands are the accumulator, a term, and perhaps a factor for that
  Run pick_index;  // null if there is none
  void (*merge)(void* into, const void* from, int64_t count);
};

struct Reduction {
  graph::Op op;
  graph::DType dtype;
  bool along_columns;
  bool has_factor;  // only a float32 sum can, and its terms may then be of a type that widens
  bool factor_is_repeated;
};

struct TileKernels {
  // `dtype` is the register type of the last operand.
  Run (*compute)(graph::Op op, graph::DType dtype, Repeated repeated);
  // Two float32 ops in one pass, or null. The bits are for the inner op's operands and the other.
  Run (*compute_pair)(const Pair& pair, Repeated repeated);
  Run (*logistic)(Repeated repeated);  // a / (1 + exp(-b)) in float32, where only `a` can repeat
  // In float32, of its first operand plus the second, if there is one. Neither can repeat. The rest
  // are parameters, which are the same for a whole tile.
  Run (*activate)(Activation activation);
  Run (*convert)(graph::DType from_register, graph::DType to);
  Run (*spread)(graph::DType dtype);  // repeats one element along its row
  Run (*load)(graph::DType dtype, Offsets offsets);
  Run (*load_as_floats)(graph::DType dtype, Offsets offsets);  // null unless it has bytes
  Run (*refer)(graph::DType dtype);                            // a load that copies nothing
  Run (*store)(graph::DType dtype, Offsets offsets);           // the value is its second operand
  Reducer (*reduce)(const Reduction& reduction);
  Run literal;
  Run index;
  Run check;       // sets the int32 that it accesses, if its operand is false anywhere
  Run draw_along;  // from a seed and an offset, at positions that are next to each other
  Run draw_at;     // at the positions in its third operand
};

// A matrix whose element (i, j) is data[rows[i] + columns[j]].
struct Grid {
  Elements data;
  const int64_t* rows;
  const int64_t* columns;

  Grid transposed() const { return {data, columns, rows}; }
};

// c = factor * a @ b, or c += that. The depth counts words, and so do `b` and `c`.
struct BlockProduct {
  static constexpr int64_t kMostDepth = 1024;
  static constexpr int64_t kMostColumns = 256;  // of a product of bytes

  Arithmetic arithmetic = Arithmetic::Floats;
  Grid a;          // of floats, bfloat16 or uint8; each of its columns is the start of a word
  const float* b;  // in panels, each of which is (depth, panel width). Bytes are signed
  int64_t panel_step;
  int64_t next_b;  // how far on the next block's panels are, if they are to be fetched meanwhile
  float* c;        // the elements of a row are next to each other
  const int64_t* c_rows;
  Extent extent;
  int64_t depth;
  bool adds;
  // For contiguous rows of `a` that lie whole pages apart, and would evict each other from the
  // cache.
  bool copies_rows;
  // How many of the last columns have vectors that run along the depth. The rows of `a` must be
  // contiguous.
  int64_t dot_columns;
  float factor = 1;  // not for bytes, nor with dot columns
  uint8_t zero = 0;  // is taken from each byte of `a`
};

// Some rows of a quantized weight (graph/quantized.h).
struct CodedRows {
  const graph::CodeFormat* format;
  const uint8_t* codes;  // dense
  const float* scales;   // dense, with a vector to spare after them
  const float* zeros;    // like the scales, or null
  int64_t count;
  int64_t depth;
  int64_t blocks;       // in a row
  int64_t block_shift;  // the logarithm of a block's length, which is at least 16

  int64_t row_bytes() const { return depth * format->bits / 8; }
};

// Tokens that are rounded to int8 in groups along the depth. For each vector of tokens and each
// group, it has a vector of offsets, one of scales, and then the group's words.
struct RoundedTokens {
  // An outlier spoils only its group. With 4 bits, the sum for half of this many fits 16 bits.
  static constexpr int64_t kMostGroup = 64;

  float* data;
  int64_t count;
  int64_t depth;
  int64_t group;
  bool are_for_nibbles;  // whether the weight has 4 bits and no zero points

  // How many floats each token takes.
  int64_t width() const { return (depth + group - 1) / group * (2 + group / 4); }
};

// For products of tokens, which are the rows of an input, with a quantized weight.
struct CodeKernels {
  static constexpr int64_t kFewTokens = 4;

  void (*widen)(Elements from, int64_t count, float* to);
  // Puts a token's elements in the order in which multiply_few() reads the codes. That takes
  // arranged_width() floats. It can round them for integers of 4 bits.
  int64_t (*arranged_width)(int64_t depth);
  void (*arrange)(const graph::CodeFormat& format, Elements token, int64_t depth, bool rounds,
                  float* to);
  // It writes the sum for a row of the weight and a token to sums[row * step + token].
  void (*multiply_few)(const CodedRows& rows, const float* arranged, int64_t tokens,
                       bool are_rounded, float* sums, int64_t step);
  // The same for whole vectors of tokens. The levels less the zeros must be int8. Unless `result`
  // is null, the sums are then copied to result[token * result_step + row].
  void (*multiply_rounded)(const CodedRows& rows, const RoundedTokens& tokens, float* sums,
                           int64_t step, float* result, int64_t result_step);
  // At most a vector of tokens, each of which is contiguous.
  void (*round)(Elements from, int64_t token_step, const RoundedTokens& to);
  // The weights from `first`, a multiple of 16, in each row. It writes whole vectors.
  void (*dequantize)(const CodedRows& rows, int64_t first, int64_t count, float* to, int64_t step);
};

// The sum of some rows of a table, each times its factor. The rows and the sum are contiguous.
struct Bag {
  Elements table;
  int64_t row_step;
  int64_t width;
  std::span<const int64_t> rows;
  int64_t readable;  // how many entries `rows` has with those of later bags, which are prefetched
  const float* factors;  // may be null
  float* sum;
};

struct MatrixKernels {
  static constexpr int64_t kRowsAtOnce = 6;

  int64_t lanes;
  int64_t panel_width;
  int64_t most_dot_columns;
  bool has_pairs;
  void (*copy)(Grid from, Grid to, Extent extent);  // one has floats, or both have one type
  // Joins neighbouring columns into the words of `to`, and fills the last one up with zeros. Either
  // the rows or the columns of `to` are runs of whole vectors. Bytes can have 128 added.
  void (*copy_words)(Grid from, Grid to, Extent extent, Arithmetic arithmetic, bool makes_unsigned);
  void (*multiply)(const BlockProduct& product);
  void (*add)(float* total, const float* part, int64_t count);
  void (*scale)(float* x, float factor, int64_t count);
  void (*sum_bag)(const Bag& bag);
  // Adds to each of `products` that of a row of the bag and `bag.sum`, which it only reads.
  void (*score_bag)(const Bag& bag, float* products);
};

// The scores of some queries. A row has room for whole vectors.
struct Scores {
  float* data;
  int64_t row_step;
  Extent extent;
  int64_t visible;  // the keys that the first query sees; each further one sees one more
};

struct SoftmaxKernels {
  // Replaces each score by exp(score - peak), and hidden ones by 0.
  void (*exponentiate)(const Scores& scores, float* peaks, float* totals);
  // Divides those by their totals. The gradients of these weights become those of the scores.
  void (*differentiate)(const Scores& powers, const float* totals, float* gradients);
};

// The three transforms of calls/winograd.h. Each has 16 matrices, `step` apart, on its other side.
struct WinogradKernels {
  using Patch = std::array<const float*, 16>;
  using Corners = std::array<float*, 4>;

  // A tap's `count` floats are whole vectors. Returns how many of all the taps' floats are 0.
  int64_t (*from_filters)(const float* taps, int64_t tap_step, int64_t count, float* to,
                          int64_t step);
  void (*from_patch)(const Patch& pixels, int64_t channels, float* to, int64_t step);
  // Returns whether all that it wrote is finite.
  bool (*to_pixels)(const float* from, int64_t step, int64_t channels, const Corners& pixels);
};

// One element of a window along one axis, as offsets in the image and in the filter.
struct Tap {
  int64_t image;
  int64_t filter;
};

// One line of windows on a channels-last image. Each channel, or narrow group, has its own filter.
struct WindowLine {
  std::span<const Tap> taps_of(int64_t window) const {
    return {horizontal + bounds[window], horizontal + bounds[window + 1]};
  }

  // How many windows from this one on have its taps. Those are evenly spaced on the image.
  int64_t count_alike(int64_t window, int64_t end) const {
    const std::span<const Tap> taps = taps_of(window);
    int64_t next = window + 1;
    while (next < end && !taps.empty() && taps_of(next).size() == taps.size() &&
           taps_of(next)[0].filter == taps[0].filter) {
      ++next;
    }
    return next - window;
  }

  // That spacing, if the next window is alike.
  int64_t step_after(int64_t window) const {
    return taps_of(window + 1)[0].image - taps_of(window)[0].image;
  }

  const float* image;
  float* filter;
  float* pixels;  // one for each window
  int64_t pixel_step;
  int64_t channels;
  std::span<const Tap> vertical;
  const Tap* horizontal;
  std::span<const int64_t> bounds;  // of each window's taps among the horizontal ones
  int64_t first_window;             // in the image's row, of which this line may be a part
};

// The horizontal taps of a line whose windows overlap, and have no gaps.
struct Slide {
  int64_t start;       // the pixel that the row's first window starts at; it may be negative
  int64_t width;       // of the image
  int64_t image_step;  // for a pixel
  int64_t first_tap;   // in the filter
  int64_t tap_step;
};

struct WindowKernels {
  using Slider = void (*)(const WindowLine& line, const Slide& slide);
  using Mixer = void (*)(const WindowLine& line);

  void (*weigh)(const WindowLine& line);
  // Weighs too, but loads each pixel once for all the windows that it is in. Null for other sizes.
  Slider (*slider)(int64_t taps, int64_t stride);
  // Weighs all channels of a group for each of its members. A tap has a row of the filter for each
  // member. Null unless several groups of this width fill a vector.
  Mixer (*mixer)(int64_t width);
  void (*take_greatest)(const WindowLine& line);
  void (*add_to_filter)(const WindowLine& line);  // the image's elements, times their pixel
};

// One sample at one step of a recurrent layer. A state is the output, and then an LSTM's cell.
struct Cell {
  int64_t hidden;
  int64_t first_unit;  // only these are computed
  int64_t end_unit;
  const float* input_bias;
  const float* hidden_bias;
  // The products with the input and with the old output, or backward their gradients. An LSTM's two
  // have the same gradient, which goes to the first.
  float* from_input;
  float* from_hidden;
  float* gates;  // as graph/recurrence.h has them; null if nothing will go backward
  const float* old_state;
  float* state;
  float* carried;  // the state's gradient, and then the old one's, less what goes through the gates
};

struct CellKernels {
  void (*forward)(const Cell& cell);
  void (*backward)(const Cell& cell);
};

struct Kernels {
  TileKernels tiles;
  MatrixKernels matrices;
  CodeKernels codes;
  SoftmaxKernels softmax;
  WinogradKernels winograd;
  WindowKernels windows;
  CellKernels (*cells)(bool is_lstm);
};

// Those for the instruction set that PyTorch has chosen.
const Kernels& kernels();

}  // namespace torch_ort::runtime::cpu
