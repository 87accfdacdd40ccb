#include <gtest/gtest.h>

#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"
#include "runtime/graph/serialize.h"
#include "runtime/graph/strided.h"
#include "runtime/support/lru_cache.h"

namespace torch_ort::graph {
namespace {

std::vector<Op> ops_of_read(int64_t count, const Layout& layout) {
  Builder g;
  g.output(read_strided(g.input({DType::Float32, memory_shape(layout, count)}), layout));
  std::vector<Op> ops;
  for (const Node& node : std::move(g).finish().nodes) ops.push_back(node.op);
  return {ops.begin() + 1, ops.end()};
}

TEST(Dim, DividesTowardMinusInfinity) {
  const Dim half = (Dim::symbol(0) - 7) / 2;
  EXPECT_EQ(half.evaluate(Ints{4}), -2);
  EXPECT_EQ(half.evaluate(Ints{10}), 1);
  EXPECT_THROW(half.number(), SymbolicSize);
}

TEST(Strided, ReadsBecomeViews) {
  EXPECT_EQ(ops_of_read(12, {{3, 4}, {4, 1}}), std::vector<Op>{});
  EXPECT_EQ(ops_of_read(12, {{4, 3}, {1, 4}}), std::vector{Op::Transpose});
  EXPECT_EQ(ops_of_read(15, {{2, 3}, {5, 2}, 5}), (std::vector{Op::Reshape, Op::Slice}));
  EXPECT_EQ(ops_of_read(4, {{3, 4}, {0, 1}}), (std::vector{Op::Reshape, Op::Expand}));
  EXPECT_EQ(ops_of_read(6, {{4, 3}, {1, 1}}).back(), Op::Gather);
}

TEST(Strided, AWriteAndItsReadCancel) {
  Builder g;
  const Value x = g.input({DType::Float32, {2, 3, 4, 5}});
  const Layout channels_last{{2, 3, 4, 5}, {60, 1, 15, 3}};
  EXPECT_EQ(read_strided(to_memory(x, channels_last), channels_last).id(), x.id());
}

TEST(Serialize, LeavesOutSizes) {
  Builder g;
  const Dim rows = Dim::symbol(0);
  g.output(mean(narrow(flatten(g.input({DType::Float32, {rows, 6}})), 0, rows, rows * 2), {0}));
  const Graph symbolic = std::move(g).finish();
  const auto at_size = [&](int64_t size) {
    Builder bound;
    const Value x = bound.input({DType::Float32, {size, 6}});
    bound.output(splice(bound, symbolic, {x}, bind_symbols({size}))[0]);
    return serialize_for_session(std::move(bound).finish(), Sizes::Inputs);
  };
  EXPECT_EQ(at_size(3).bytes, at_size(50).bytes);
  EXPECT_EQ(at_size(50).sizes.front().values, Ints{300});
}

TEST(Rewrite, MergesDuplicatesButNotSignedZeros) {
  Builder g;
  const Value x = g.input({DType::Float32, {4}});
  for (const double zero : {0.0, 0.0, -0.0}) g.output(x * zero);
  const Graph merged = merge_duplicates(std::move(g).finish());
  EXPECT_EQ(merged.outputs[0], merged.outputs[1]);
  EXPECT_NE(merged.outputs[0], merged.outputs[2]);
}

TEST(LruCache, DropsTheLeastRecentlyUsed) {
  runtime::LruCache<int, int> cache(2);
  cache.insert(1, 10);
  cache.insert(2, 20);
  cache.find(1);
  cache.insert(3, 30);
  EXPECT_EQ(cache.find(2), nullptr);
  EXPECT_EQ(*cache.find(1), 10);
}

TEST(LruCache, KeepsWithinItsBytes) {
  runtime::LruCache<int, int> cache(10, 100);
  cache.insert(1, 10, 60);
  cache.insert(2, 20, 30);
  cache.insert(3, 30, 30);
  EXPECT_EQ(cache.find(1), nullptr);
  EXPECT_NE(cache.find(2), nullptr);
  cache.insert(4, 40, 500);
  EXPECT_EQ(cache.find(2), nullptr);
  EXPECT_EQ(*cache.find(4), 40);
}

}  // namespace
}  // namespace torch_ort::graph
