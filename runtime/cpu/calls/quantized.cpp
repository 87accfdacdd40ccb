#include "runtime/cpu/calls/quantized.h"

#include <bit>

#include "runtime/cpu/calls/panels.h"
#include "runtime/cpu/kernels/dispatch.h"

namespace torch_ort::runtime::cpu {
namespace {

using graph::DType;

constexpr int64_t kStrip = 48;  // rows of the weight in a task
constexpr int64_t kMostTokens = 256;
constexpr int64_t kSumStep = kMostTokens + 16;
constexpr int64_t kMostDepth = 512;  // of a strip of floats
constexpr int64_t kGroup = RoundedTokens::kMostGroup;

void prefetch(Elements from, int64_t count) {
  for (int64_t i = 0; i < count * info(from.dtype).bytes; i += kCacheLine) {
    __builtin_prefetch(static_cast<const std::byte*>(from.address) + i, 0, 2);
  }
}

// A matrix with dense rows that follow each other, which is a copy unless `x` is like that.
class Dense {
 public:
  explicit Dense(const Array& x) : data(x.data) {
    const auto [rows, columns] = std::pair(x.sizes[0], x.sizes[1]);
    if ((columns == 1 || x.strides[1] == 1) && (rows == 1 || x.strides[0] == columns)) return;
    const bool has_bytes = info(data.dtype).bytes == 1;
    data = {copy_.emplace(divide_up(rows * columns, has_bytes ? 4 : 1)).data(),
            has_bytes ? data.dtype : DType::Float32};
    copy_in_parallel(x.data, has_bytes ? Elements(data.address, DType::UInt8) : data,
                     {{rows, x.strides[0], 0, columns}}, {{columns, x.strides[1], 0, 1}});
  }

  Elements data;

 private:
  std::optional<Workspace> copy_;
};

class Product {
 public:
  Product(const graph::Node& node, Arrays arrays)
      : format_(*graph::find_format(node.attribute<std::string>("format"))),
        block_(node.attribute<int64_t>("block")),
        tokens_(arrays[0].sizes[0]),
        depth_(arrays[0].sizes[1]),
        rows_(arrays[1].sizes[0]),
        blocks_(arrays[2].sizes[1]),
        input_(arrays[0]),
        codes_(arrays[1]),
        scales_(arrays[2]),
        result_{arrays.back().data, arrays.back().strides[0], arrays.back().strides[1]} {
    if (node.inputs.size() > 3) zeros_.emplace(arrays[3]);
  }

  void run(bool may_round) const {
    const bool rounds = may_round && format_.has_integer_levels;
    if (tokens_ <= CodeKernels::kFewTokens) return run_for_few(rounds);
    const bool has_bytes = !zeros_ || (format_.bits == 4 && zeros_->data.dtype == DType::Int8);
    if (rounds && has_bytes) return run_in_integers();
    run_in_floats();
  }

 private:
  // What a thread needs for a strip, in its own memory.
  struct Room {
    float* sums;
    float* scales;
    float* zeros;
    float* rest;
  };

  Room room_with(int64_t floats) const {
    const int64_t per_block = round_up(kStrip * blocks_, 16) + 16;
    auto* memory =
        static_cast<float*>(thread_memory(4 * (kStrip * kSumStep + 2 * per_block + floats)));
    float* scales = memory + kStrip * kSumStep;
    return {memory, scales, scales + per_block, scales + 2 * per_block};
  }

  CodedRows strip(int64_t index, const Room& room) const {
    const int64_t first = index * kStrip;
    const int64_t count = std::min(kStrip, rows_ - first);
    kernels_.widen(scales_.data + first * blocks_, count * blocks_, room.scales);
    prefetch(scales_.data + (first + count) * blocks_, count * blocks_);
    if (zeros_) kernels_.widen(zeros_->data + first * blocks_, count * blocks_, room.zeros);
    return {.format = &format_,
            .codes = static_cast<const uint8_t*>(codes_.data.address) +
                     first * depth_ * format_.bits / 8,
            .scales = room.scales,
            .zeros = zeros_ ? room.zeros : nullptr,
            .count = count,
            .depth = depth_,
            .blocks = blocks_,
            .block_shift = block_ == 0 ? 30 : std::countr_zero(static_cast<uint64_t>(block_))};
  }

  void run_for_few(bool rounds) const {
    const int64_t width = kernels_.arranged_width(depth_);
    const int64_t cycles = rows_ * depth_ * (tokens_ + 1) / 16;
    share_out(strips(), threads_for(cycles), [&](int64_t index, int64_t end) {
      const Room room = room_with(tokens_ * width);
      for (int64_t i = 0; i < tokens_; ++i)
        kernels_.arrange(format_, input_.data + i * depth_, depth_, rounds, room.rest + i * width);
      for (; index < end; ++index) {
        const CodedRows rows = strip(index, room);
        kernels_.multiply_few(rows, room.rest, tokens_, rounds, room.sums, tokens_);
        for (int64_t i = 0; i < tokens_; ++i) {
          float* to = result_.from_row(i).data.floats() + index * kStrip * result_.column_step;
          for (int64_t j = 0; j < rows.count; ++j)
            to[j * result_.column_step] = room.sums[j * tokens_ + i];
        }
      }
    });
  }

  // Calls `multiply` for each strip and each block of at most `most` tokens, with their
  // part of the result, in which the tokens are columns.
  template <class Multiply>
  void for_each_task(int64_t most, int64_t floats, int64_t cycles, const Multiply& multiply) const {
    const int64_t step = even_part(tokens_, most, Panels::width());
    balance(divide_up(tokens_, step) * strips(), threads_for(cycles),
            [&](int64_t /*thread*/, int64_t task, int64_t end) {
              const Room room = room_with(floats);
              for (; task < end; ++task) {
                const auto [block, index] = std::div(task, strips());
                const Range tokens{block * step, std::min(step, tokens_ - block * step)};
                const CodedRows rows = strip(index, room);
                multiply(rows, tokens, room,
                         result_.from_row(tokens.first).transposed().from_row(index * kStrip));
              }
            });
  }

  void run_in_integers() const {
    const int64_t lanes = kernels().matrices.lanes;
    RoundedTokens all{nullptr, tokens_, depth_, block_ == 0 ? kGroup : std::min(kGroup, block_),
                      format_.bits == 4 && !zeros_};
    const Workspace memory(round_up(tokens_, lanes) * all.width());
    const auto part = [&](Range tokens) {
      return RoundedTokens{memory.data() + tokens.first * all.width(), tokens.count, depth_,
                           all.group, all.are_for_nibbles};
    };
    share_out(divide_up(tokens_, lanes), threads_for(tokens_ * depth_ / 2),
              [&](int64_t i, int64_t end) {
                for (i *= lanes; i < end * lanes; i += lanes) {
                  kernels_.round(input_.data + i * depth_, depth_,
                                 part({i, std::min(lanes, tokens_ - i)}));
                }
              });
    const int64_t most = std::clamp(cached_floats() / all.width(), Panels::width(), kMostTokens);
    for_each_task(most, 0, round_up(tokens_, lanes) * rows_ * depth_ / 64,
                  [&](const CodedRows& rows, Range tokens, const Room& room, Matrix to) {
                    const bool is_direct = to.row_step == 1;
                    kernels_.multiply_rounded(rows, part(tokens), room.sums, kSumStep,
                                              is_direct ? to.data.floats() : nullptr,
                                              to.column_step);
                    if (!is_direct)
                      copy_matrix({room.sums, kSumStep}, to, rows.count, tokens.count);
                  });
  }

  void run_in_floats() const {
    constexpr int64_t kStep = kMostDepth + 16;
    const Arithmetic arithmetic = float_arithmetic(input_.data.dtype, input_.data.dtype);
    const int64_t words = divide_up(depth_, per_word(arithmetic));
    const Workspace memory(Panels::floats_for(words, tokens_));
    Panels(memory.data(), depth_, tokens_, arithmetic).fill({input_.data, 1, depth_});
    const int64_t most = std::clamp(cached_floats() / words, 2 * Panels::width(), kMostTokens);
    for_each_task(most, kStrip * kStep, tokens_ * rows_ * words / 16,
                  [&](const CodedRows& rows, Range tokens, const Room& room, Matrix to) {
                    Range{0, depth_}.for_each_block(kMostDepth, 32, [&](Range inner) {
                      kernels_.dequantize(rows, inner.first, inner.count, room.rest, kStep);
                      float* first = memory.data() + tokens.first * words +
                                     inner.first / per_word(arithmetic) * Panels::width();
                      Panels(first, depth_, tokens.count, arithmetic)
                          .multiply({{room.rest, kStep},
                                     {room.sums, kSumStep},
                                     rows.count,
                                     /*adds=*/inner.first != 0},
                                    inner.count, {0, tokens.count});
                    });
                    copy_matrix({room.sums, kSumStep}, to, rows.count, tokens.count);
                  });
  }

  int64_t strips() const { return divide_up(rows_, kStrip); }

  const CodeKernels& kernels_ = kernels().codes;
  const graph::CodeFormat& format_;
  int64_t block_;
  int64_t tokens_;
  int64_t depth_;
  int64_t rows_;
  int64_t blocks_;
  Dense input_;
  Dense codes_;
  Dense scales_;
  std::optional<Dense> zeros_;
  Matrix result_;
};

}  // namespace

plan::LibraryOp quantized_product() {
  const auto flops = [](const graph::Graph& graph, const graph::Node& node) {
    return 2 * numel(node.type) * graph[node.inputs[0]].type.shape[1];
  };
  const auto accept = [](const graph::Graph& graph, const graph::Node& node, bool /*extras*/) {
    const auto block = static_cast<uint64_t>(node.attribute<int64_t>("block"));
    const auto is_double = [&](graph::ValueId id) {
      return graph[id].type.dtype == DType::Float64;
    };
    const bool fits = (block == 0 || (block >= 16 && std::has_single_bit(block))) &&
                      std::ranges::none_of(node.inputs, is_double);
    return fits ? std::optional(graph::Attributes{}) : std::nullopt;
  };
  return {.op = graph::Op::QuantizedMatMul, .flops = flops, .accept = accept};
}

void multiply_quantized(const graph::Node& node, Arrays arrays) {
  Product(node, arrays).run(node.attribute<int64_t>("may_round") != 0);
}

}  // namespace torch_ort::runtime::cpu
