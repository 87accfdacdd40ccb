#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <list>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace torch_ort::runtime {

// A map that keeps its most recently used entries. It is not thread-safe.
template <class Key, class Mapped, class Hash = std::hash<Key>>
class LruCache {
 public:
  explicit LruCache(size_t capacity, size_t most_bytes = std::numeric_limits<size_t>::max())
      : capacity_(capacity), most_bytes_(most_bytes) {}

  Mapped* find(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    recency_.splice(recency_.begin(), recency_, found->second.place);
    return &found->second.value;
  }

  // The key must be new. An entry is kept even if it alone has too many bytes.
  Mapped& insert(Key key, Mapped value, size_t bytes = 0) {
    while (!entries_.empty() && (entries_.size() == capacity_ || bytes_ + bytes > most_bytes_)) {
      erase(*recency_.back());
    }
    bytes_ += bytes;
    auto& [stored, entry] =
        *entries_.emplace(std::move(key), Entry{std::move(value), bytes, {}}).first;
    entry.place = recency_.insert(recency_.begin(), &stored);
    return entry.value;
  }

  void erase(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return;
    bytes_ -= found->second.bytes;
    recency_.erase(found->second.place);
    entries_.erase(found);
  }

  template <class Predicate>
  void erase_if(const Predicate& predicate) {
    for (auto next = entries_.begin(); next != entries_.end();) {
      const auto& [key, entry] = *next++;
      if (predicate(entry.value)) erase(key);
    }
  }

  void clear() {
    entries_.clear();
    recency_.clear();
    bytes_ = 0;
  }

 private:
  struct Entry {
    Mapped value;
    size_t bytes;
    typename std::list<const Key*>::iterator place;
  };

  size_t capacity_;
  size_t most_bytes_;
  size_t bytes_ = 0;
  std::unordered_map<Key, Entry, Hash> entries_;
  std::list<const Key*> recency_;
};

struct WordsHash {
  size_t operator()(const std::vector<int64_t>& words) const {
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)});
  }
};

template <class Mapped>
using WordsCache = LruCache<std::vector<int64_t>, Mapped, WordsHash>;

}  // namespace torch_ort::runtime
