#include "runtime/graph/size_table.h"

#include <gtest/gtest.h>

#include "runtime/graph/size_queries.h"

namespace torch_ort::graph {
namespace {

bool passes(const SizeTable& table, const Ints& integers) {
  return table.evaluate(integers).has_value();
}

TEST(SizeTable, MakesOneSymbolOfIntegersThatMoveTogether) {
  SizeTable table(std::vector<Ints>{{5, 64, 5, 9}, {7, 64, 7, 2}});
  const Shape sizes = table.integers();
  const Dim total = sizes[0] * sizes[1] + sizes[3];
  table.seal();
  EXPECT_EQ(total.evaluate(table.evaluate(Ints{3, 64, 3, 1}).value()), 193);
  EXPECT_FALSE(passes(table, {3, 32, 3, 1}));
  EXPECT_FALSE(passes(table, {3, 64, 4, 1}));
}

TEST(SizeTable, GuardsEveryPlainQuestion) {
  SizeTable table(std::vector<Ints>{{5, 20, 3}, {7, 30, 4}});
  const Shape sizes = table.integers();
  EXPECT_FALSE(sizes[0] == 6);
  EXPECT_TRUE(sizes[0] < sizes[1]);
  EXPECT_EQ(sizes[2].number(), 3);
  table.seal();
  EXPECT_TRUE(passes(table, {8, 9, 3}));
  EXPECT_EQ(table.describe_failure(Ints{6, 9, 3}), "the guard 6 != s0 failed, with s0 = 6");
  EXPECT_FALSE(passes(table, {9, 9, 3}));
  EXPECT_FALSE(passes(table, {8, 9, 4}));
}

TEST(SizeTable, GuardsOnlyWhatAlwaysHeld) {
  SizeTable table(std::vector<Ints>{{8, 12}, {16, 13}});
  const Shape sizes = table.integers();
  EXPECT_TRUE(always_divides(4, sizes[0]));
  EXPECT_FALSE(always_divides(4, sizes[1]));
  EXPECT_FALSE(always_equal(sizes[0], sizes[1]));
  table.seal();
  EXPECT_TRUE(passes(table, {4, 4}));
  EXPECT_TRUE(passes(table, {4, 5}));
  EXPECT_FALSE(passes(table, {6, 4}));
}

TEST(SizeTable, GuardsADivisorAndAThresholdThatIsFarExceeded) {
  SizeTable table(std::vector<Ints>{{8, 2}, {9, 3}});
  const Shape sizes = table.integers();
  EXPECT_FALSE(reaches(sizes[0] / sizes[1], 10));
  table.seal();
  EXPECT_TRUE(passes(table, {80, 1}));
  EXPECT_FALSE(passes(table, {81, 1}));
  EXPECT_FALSE(passes(table, {8, 0}));
}

TEST(SizeTable, AnswersNothingOnceItIsSealed) {
  SizeTable table(std::vector<Ints>{{5}, {7}});
  const Dim size = table.integers()[0];
  table.seal();
  EXPECT_THROW(size.number(), std::logic_error);
  EXPECT_THROW(guess(size), std::logic_error);
}

}  // namespace
}  // namespace torch_ort::graph
