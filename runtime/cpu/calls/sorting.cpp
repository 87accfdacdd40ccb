#include "runtime/cpu/calls/sorting.h"

#include <bit>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "runtime/cpu/calls/loops.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::cpu {
namespace {

using graph::DType;

constexpr size_t kMostInserted = 24;
constexpr int kMostDigitBits = 11;
constexpr int64_t kTooLong = 1 << 23;  // to keep a workspace of 16 bytes for each element
constexpr int64_t kCyclesPerItem = 40;

// The leading bits of a key, and then its position. So no two are equal, and any sort is stable.
using Item = uint64_t;

int width(uint64_t x) { return static_cast<int>(std::bit_width(x)); }

// Keys are in the order of their numbers. The two zeros have one key, and all NaNs the greatest.
template <class T>
uint64_t key_of(T x) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  constexpr Bits kSign = Bits{1} << (8 * sizeof(T) - 1);
  if constexpr (std::is_integral_v<T>) return static_cast<Bits>(x) ^ kSign;
  const auto bits = std::bit_cast<Bits>(x + T{0});
  const Bits flipped = (Bits{0} - (bits >> (8 * sizeof(T) - 1))) | kSign;
  return std::isnan(x) ? ~Bits{0} : bits ^ flipped;
}

void insertion_sort(std::span<Item> items) {
  for (size_t next = 1; next < items.size(); ++next) {
    const Item item = items[next];
    // Most items move by one place or none, which takes no branch.
    const Item earlier = items[next - 1];
    items[next] = std::max(item, earlier);
    const Item moving = std::min(item, earlier);
    size_t i = next - 1;
    for (; i > 0 && moving < items[i - 1]; --i) items[i] = items[i - 1];
    items[i] = moving;
  }
}

template <class Key>
std::pair<uint64_t, uint64_t> range_of(std::span<const Item> items, const Key& key) {
  uint64_t least = UINT64_MAX;
  uint64_t greatest = 0;
  for (const Item item : items) {
    least = std::min(least, key(item));
    greatest = std::max(greatest, key(item));
  }
  return {least, greatest - least};
}

// Deals the items into buckets by the leading digit of their range, and each large bucket likewise.
// That leaves every item within a few places of its own.
void nearly_sort(std::span<Item> items, Item* spare) {
  const auto [least, range] = range_of(items, std::identity());
  // Many items are first dealt into a few buckets that fit the cache.
  const int wanted = width(items.size() - 1);
  const int bits = std::min({wanted > kMostDigitBits + 1 ? wanted + 1 - kMostDigitBits : wanted,
                             kMostDigitBits, width(range)});
  const int shift = width(range) - bits;
  std::array<uint32_t, size_t{1} << kMostDigitBits> room;
  const std::span<uint32_t> places = std::span(room).first(size_t{1} << bits);
  std::ranges::fill(places, 0);
  for (const Item item : items) ++places[(item - least) >> shift];
  uint32_t total = 0;
  uint32_t largest = 0;
  for (uint32_t& place : places) {
    largest = std::max(largest, place);
    total += std::exchange(place, total);
  }
  for (const Item item : items) spare[places[(item - least) >> shift]++] = item;
  std::copy_n(spare, items.size(), items.begin());
  if (largest <= kMostInserted) return;
  size_t begin = 0;
  for (const size_t end : places) {
    if (end - begin > kMostInserted) nearly_sort(items.subspan(begin, end - begin), spare);
    begin = end;
  }
}

// Puts positions of `bits` bits in the order of their keys. Those whose keys agree in all the bits
// that an item has room for are sorted again, by the rest.
template <class Key>
void sort_positions(std::span<Item> items, int bits, Item* spare, const Key& key) {
  const auto [least, range] = range_of(items, key);
  const int dropped = std::max(width(range) + bits - 64, 0);
  for (Item& item : items) item |= (key(item) - least) >> dropped << bits;
  if (items.size() > kMostInserted) nearly_sort(items, spare);
  insertion_sort(items);
  for (size_t begin = 0, end = 0; begin < items.size(); begin = end) {
    const uint64_t leading = items[begin] >> bits;
    do {
      items[end++] -= leading << bits;
    } while (dropped != 0 && end < items.size() && items[end] >> bits == leading);
    if (end - begin > 1) sort_positions(items.subspan(begin, end - begin), bits, spare, key);
  }
}

template <class T>
void sort_lines(const graph::Node& node, const Array& x, const Array& order) {
  const int64_t axis = node.attribute<int64_t>("axis");
  const uint64_t reversal = node.attribute<int64_t>("largest") != 0 ? UINT64_MAX : 0;
  const int64_t length = x.sizes[axis];
  Loops lines;
  for (int64_t i = 0; i < x.rank(); ++i) {
    if (i != axis) lines.push_back({x.sizes[i], x.strides[i], order.strides[i]});
  }
  lines = merged(lines);
  const int64_t count = count_of(lines);
  share_out(count, threads_for(count * length * kCyclesPerItem), [&](int64_t line, int64_t end) {
    const Workspace memory(2 * length * int64_t{sizeof(Item) / sizeof(float)});
    const std::span items(reinterpret_cast<Item*>(memory.data()), length);
    for (; line < end; ++line) {
      std::array<int64_t, 2> starts{};
      list_offsets(lines, &Loop::a, line, 1, starts.data());
      list_offsets(lines, &Loop::b, line, 1, starts.data() + 1);
      const T* from = static_cast<const T*>(x.data.address) + starts[0];
      int64_t* to = static_cast<int64_t*>(order.data.address) + starts[1];
      const auto key = [from, reversal, step = x.strides[axis]](Item position) {
        return key_of(from[static_cast<int64_t>(position) * step]) ^ reversal;
      };
      std::iota(items.begin(), items.end(), 0);
      sort_positions(items, width(length), items.data() + length, key);
      for (int64_t i = 0; i < length; ++i)
        to[i * order.strides[axis]] = static_cast<int64_t>(items[i]);
    }
  });
}

}  // namespace

bool is_whole_sort(const plan::LibraryCall& call) {
  const auto& [dtype, shape] = call.operands[0].type;
  const int64_t axis = call.node.attribute<int64_t>("axis");
  return (dtype == DType::Float32 || dtype == DType::Float64 || dtype == DType::Int64) &&
         always_equal(shape[axis], call.node.type.shape[axis]) && !reaches(shape[axis], kTooLong);
}

void sort(const graph::Node& node, Arrays arrays) {
  switch (arrays[0].data.dtype) {
    case DType::Float32: return sort_lines<float>(node, arrays[0], arrays[1]);
    case DType::Float64: return sort_lines<double>(node, arrays[0], arrays[1]);
    default: return sort_lines<int64_t>(node, arrays[0], arrays[1]);
  }
}

}  // namespace torch_ort::runtime::cpu
