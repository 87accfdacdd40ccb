// A thread packs one head's keys and values, and goes through its queries a block at a time. Only
// one block's scores exist, so memory grows with the length and not with its square.

#include "runtime/cpu/calls/attention.h"

#include <cmath>
#include <deque>
#include <limits>

#include "runtime/cpu/calls/panels.h"
#include "runtime/cpu/kernels/dispatch.h"

namespace torch_ort::runtime::cpu {
namespace {

constexpr int64_t kMostQueries = 96;

// Some queries of one head.
struct Block {
  int64_t sample;
  int64_t head;
  Range queries;
  int64_t keys;  // that any of them sees

  // Axes that are missing or of size 1 are broadcast.
  Matrix of(const Array& x) const {
    const auto stride = [&](int64_t axis) {
      axis -= 4 - x.rank();
      return axis < 0 || x.sizes[axis] == 1 ? 0 : x.strides[axis];
    };
    return Matrix{x.data + sample * stride(0) + head * stride(1), stride(2), stride(3)}.from_row(
        queries.first);
  }
};

// A unit is one sample's head of keys, with the blocks of all the heads of queries that share it.
struct Problem {
  Problem(const graph::Node& node, Arrays arrays)
      : query(arrays[0]),
        key(arrays[1]),
        value(arrays[2]),
        mask(node.attribute<int64_t>("is_masked") != 0 ? &arrays[3] : nullptr),
        is_causal(node.attribute<int64_t>("is_causal") != 0),
        scale(static_cast<float>(node.find("scale") != nullptr ? node.attribute<double>("scale")
                                                               : 1 / std::sqrt(features))) {}

  Matrix head_of(const Array& x, int64_t unit) const {
    return Block{unit / key.sizes[1], unit % key.sizes[1], {0, keys}, keys}.of(x);
  }

  // Early and late queries take turns, so that causal work is shared evenly.
  Block block(int64_t unit, int64_t index) const {
    const int64_t turn = index % blocks_per_head;
    const int64_t first = (turn % 2 == 0 ? turn / 2 : blocks_per_head - 1 - turn / 2) * block_size;
    const int64_t end = std::min(query.sizes[2], first + block_size);
    return {unit / key.sizes[1],
            unit % key.sizes[1] * group + index / blocks_per_head,
            {first, end - first},
            is_causal ? std::min(keys, end) : keys};
  }

  int64_t threads() const {
    return threads_for(units * blocks * (block_size * keys * (features + 8) / 8 + 2000));
  }

  const Array& query;
  const Array& key;
  const Array& value;
  const Array* mask;
  bool is_causal;
  int64_t keys = key.sizes[2];
  int64_t features = key.sizes[3];
  float scale;
  Arithmetic arithmetic = float_arithmetic(query.data.dtype, key.data.dtype);
  int64_t units = key.sizes[0] * key.sizes[1];
  int64_t group = query.sizes[1] / key.sizes[1];
  int64_t block_size = even_part(query.sizes[2], keys > 512 || is_causal ? 48 : kMostQueries, 6);
  int64_t blocks_per_head = divide_up(query.sizes[2], block_size);
  int64_t blocks = group * blocks_per_head;      // of a unit
  int64_t score_step = round_up(keys, 16) | 16;  // so that rows do not compete for the cache
};

// What both directions do with a block. Each thread has its own.
class Worker {
 protected:
  explicit Worker(const Problem& x) : x_(x) {}

  float* borrow(int64_t count) { return memory_.emplace_back(count).data(); }
  Matrix matrix(int64_t rows, int64_t step) { return {borrow(rows * step), step}; }
  Panels panels(int64_t depth, int64_t columns) {
    return {borrow(Panels::floats_for(depth, columns)), depth, columns, x_.arithmetic};
  }

  Scores weigh(const Block& block) {
    const int64_t rows = block.queries.count;
    copy_matrix(block.of(x_.query), queries_, rows, x_.features);
    if (x_.mask != nullptr) copy_matrix(block.of(*x_.mask), scores_, rows, block.keys);
    keys_across_.multiply(
        {.a = queries_, .c = scores_, .rows = rows, .adds = x_.mask != nullptr, .factor = x_.scale},
        x_.features, {0, block.keys});
    const Scores scores{scores_.data.floats(),
                        x_.score_step,
                        {rows, block.keys},
                        x_.is_causal ? block.queries.first + 1 : x_.keys};
    kernels().softmax.exponentiate(scores, peaks_.data(), totals_.data());
    return scores;
  }

  const Problem& x_;
  std::vector<Workspace> memory_;
  const Panels keys_across_ = panels(x_.features, x_.keys);
  const Matrix queries_ = matrix(x_.block_size, x_.features);
  const Matrix scores_ = matrix(x_.block_size, x_.score_step);
  const Matrix sums_ = matrix(x_.block_size, x_.features);
  std::array<float, kMostQueries> peaks_;
  std::array<float, kMostQueries> totals_;
};

class Forward : Worker {
 public:
  explicit Forward(const Problem& x) : Worker(x) {}

  void start(int64_t unit) const {
    keys_across_.fill(x_.head_of(x_.key, unit).transposed());
    values_.fill(x_.head_of(x_.value, unit));
  }

  void run(const Block& block, const Array& output, const Array& logsumexp) {
    const int64_t rows = block.queries.count;
    weigh(block);
    values_.multiply({scores_, sums_, rows}, block.keys, {0, x_.features});
    for (int64_t i = 0; i < rows; ++i) {
      kernels().matrices.scale(sums_.from_row(i).data.floats(),
                               totals_[i] == 0 ? 0 : 1 / totals_[i], x_.features);
    }
    copy_matrix(sums_, block.of(output), rows, x_.features);
    if (!logsumexp.data) return;
    const Numbers& strides = logsumexp.strides;
    float* to = logsumexp.data.floats() + block.sample * strides[0] + block.head * strides[1];
    for (int64_t i = 0; i < rows; ++i) {
      to[(block.queries.first + i) * strides[2]] =
          totals_[i] == 0 ? 0 : peaks_[i] + std::log(totals_[i]);
    }
  }

 private:
  const Panels values_ = panels(x_.keys, x_.features);
};

// It computes the softmax again, so it needs neither the output nor the logsumexp.
class Backward : Worker {
 public:
  explicit Backward(const Problem& x) : Worker(x) {}

  void run(int64_t unit, Range blocks, const Array& grad, const Array& to_query) {
    keys_across_.fill(x_.head_of(x_.key, unit).transposed());
    keys_.fill(x_.head_of(x_.key, unit));
    values_across_.fill(x_.head_of(x_.value, unit).transposed());
    std::fill_n(to_keys_.data.floats(), 2 * x_.keys * x_.features, 0.0F);
    for (int64_t i = 0; i < blocks.count; ++i)
      run(x_.block(unit, blocks.first + i), grad, to_query);
  }

  void add(const Backward& other) const {
    kernels().matrices.add(to_keys_.data.floats(), other.to_keys_.data.floats(),
                           2 * x_.keys * x_.features);
  }

  void finish(int64_t unit, const Array& to_key, const Array& to_value) const {
    if (to_key.data) copy_matrix(to_keys_, x_.head_of(to_key, unit), x_.keys, x_.features);
    if (to_value.data) copy_matrix(to_values_, x_.head_of(to_value, unit), x_.keys, x_.features);
  }

 private:
  void run(const Block& block, const Array& grad, const Array& to_query) {
    const int64_t rows = block.queries.count;
    const Range features{0, x_.features};
    const Scores powers = weigh(block);
    copy_matrix(block.of(grad), sums_, rows, x_.features);
    values_across_.multiply({sums_, to_scores_, rows}, x_.features, {0, block.keys});
    kernels().softmax.differentiate(powers, totals_.data(), to_scores_.data.floats());

    factor_.fill(sums_, rows);
    factor_.multiply({scores_.transposed(), to_values_, block.keys, /*adds=*/true}, rows, features);
    factor_.fill(queries_, rows);
    factor_.multiply({.a = to_scores_.transposed(),
                      .c = to_keys_,
                      .rows = block.keys,
                      .adds = true,
                      .factor = x_.scale},
                     rows, features);
    keys_.multiply({.a = to_scores_, .c = sums_, .rows = rows, .factor = x_.scale}, block.keys,
                   features);
    copy_matrix(sums_, block.of(to_query), rows, x_.features);
  }

  const Panels keys_ = panels(x_.keys, x_.features);
  const Panels values_across_ = panels(x_.features, x_.keys);
  const Panels factor_ = panels(x_.block_size, x_.features);
  const Matrix to_scores_ = matrix(x_.block_size, x_.score_step);
  const Matrix to_keys_ = matrix(2 * x_.keys, x_.features);
  const Matrix to_values_ = to_keys_.from_row(x_.keys);
};

// The keys that one query sees, with what its mask adds to their scores.
class VisibleKeys {
 public:
  explicit VisibleKeys(const Problem& x) : x_(x) {}

  // Heads usually share a mask, so the answer for one serves the next.
  void find(const Block& query) {
    const Matrix mask = x_.mask != nullptr ? query.of(*x_.mask) : Matrix{};
    if (mask.data.address == mask_ && query.keys == keys_) return;
    mask_ = mask.data.address;
    keys_ = query.keys;
    biases.assign(keys_, 0);
    if (mask.data) copy_matrix(mask, {biases.data(), keys_}, 1, keys_);
    positions.clear();
    for (int64_t key = 0; key < keys_; ++key) {
      if (biases[key] == -std::numeric_limits<float>::infinity()) continue;
      biases[positions.size()] = biases[key];
      positions.push_back(key);
    }
  }

  std::vector<int64_t> positions;
  std::vector<float> biases;

 private:
  const Problem& x_;
  const void* mask_ = nullptr;
  int64_t keys_ = -1;
};

// `memory` has room for the features, and then for a row of scores.
void attend_to(const Problem& x, const Block& query, const VisibleKeys& visible, float* memory,
               const Array& output) {
  const int64_t unit = query.sample * x.key.sizes[1] + query.head / x.group;
  const int64_t count = std::ssize(visible.positions);
  const Matrix row{memory, x.features};
  float* scores = memory + x.features;
  const auto bag_of = [&](const Array& table) {
    const Matrix head = x.head_of(table, unit);
    return Bag{head.data, head.row_step, x.features, visible.positions, count, scores, memory};
  };
  copy_matrix(query.of(x.query), row, 1, x.features);
  kernels().matrices.scale(memory, x.scale, x.features);
  std::copy_n(visible.biases.begin(), count, scores);
  kernels().matrices.score_bag(bag_of(x.key), scores);
  float peak = 0;
  float total = 0;
  kernels().softmax.exponentiate({scores, x.score_step, {1, count}, count}, &peak, &total);
  kernels().matrices.sum_bag(bag_of(x.value));
  kernels().matrices.scale(memory, total == 0 ? 0 : 1 / total, x.features);
  copy_matrix(row, query.of(output), 1, x.features);
}

}  // namespace

void attend_to_visible(const graph::Node& node, Arrays arrays) {
  const Problem x(node, arrays);
  if (x.key.strides[3] != 1 || x.value.strides[3] != 1) return attend(node, arrays);
  const int64_t heads = x.query.sizes[1];
  const int64_t queries = x.query.sizes[2];
  const int64_t tasks = x.query.sizes[0] * queries * heads;
  const auto query_of = [&](int64_t task) {
    const int64_t position = task / heads % queries;
    return Block{task / heads / queries,
                 task % heads,
                 {position, 1},
                 x.is_causal ? std::min(x.keys, position + 1) : x.keys};
  };
  VisibleKeys first(x);
  first.find(query_of(0));
  const int64_t cycles = tasks * (std::ssize(first.positions) * x.features / 2 + 300);
  share_out(tasks, threads_for(cycles), [&](int64_t begin, int64_t end) {
    VisibleKeys visible = first;
    auto* memory = static_cast<float*>(
        thread_memory((x.features + x.score_step) * static_cast<int64_t>(sizeof(float))));
    for (int64_t task = begin; task < end; ++task) {
      const Block query = query_of(task);
      visible.find(query);
      attend_to(x, query, visible, memory, arrays.end()[-2]);
    }
  });
}

void attend(const graph::Node& node, Arrays arrays) {
  const Problem x(node, arrays);
  share_out(x.units * x.blocks, x.threads(), [&](int64_t begin, int64_t end) {
    Forward worker(x);
    for (int64_t task = begin; task < end; ++task) {
      const auto [unit, index] = std::div(task, x.blocks);
      if (task == begin || index == 0) worker.start(unit);
      worker.run(x.block(unit, index), arrays.end()[-2], arrays.back());
    }
  });
}

void attend_backward(const graph::Node& node, Arrays arrays) {
  const Problem x(node, arrays);
  const Array& grad = arrays[node.inputs.size() - 3];
  const Arrays results = arrays.last(3);
  const int64_t threads = x.threads();
  if (x.units % threads == 0 || x.units >= 2 * threads) {
    return share_out(x.units, threads, [&](int64_t unit, int64_t end) {
      for (Backward worker(x); unit < end; ++unit) {
        worker.run(unit, {0, x.blocks}, grad, results[0]);
        worker.finish(unit, results[1], results[2]);
      }
    });
  }
  // With few units, several threads share each, and their sums are added afterward.
  const int64_t pieces = std::min(x.blocks, divide_up(2 * threads, x.units));
  std::deque<Backward> workers;
  while (std::ssize(workers) < x.units * pieces) workers.emplace_back(x);
  share_out(x.units * pieces, threads, [&](int64_t task, int64_t end) {
    for (; task < end; ++task) {
      workers[task].run(task / pieces, Range::part(x.blocks, task % pieces, pieces, 1), grad,
                        results[0]);
    }
  });
  share_out(x.units, threads, [&](int64_t unit, int64_t end) {
    for (; unit < end; ++unit) {
      for (int64_t i = 1; i < pieces; ++i) workers[unit * pieces].add(workers[unit * pieces + i]);
      workers[unit * pieces].finish(unit, results[1], results[2]);
    }
  });
}

}  // namespace torch_ort::runtime::cpu
