#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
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
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  Mapped* find(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    recency_.splice(recency_.begin(), recency_, found->second.place);
    return &found->second.value;
  }

  // The key must be new.
  Mapped& insert(Key key, Mapped value) {
    if (entries_.size() == capacity_) {
      entries_.erase(entries_.find(*recency_.back()));
      recency_.pop_back();
    }
    auto& [stored, entry] = *entries_.emplace(std::move(key), Entry{std::move(value), {}}).first;
    entry.place = recency_.insert(recency_.begin(), &stored);
    return entry.value;
  }

  void erase(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return;
    recency_.erase(found->second.place);
    entries_.erase(found);
  }

  void clear() {
    entries_.clear();
    recency_.clear();
  }

 private:
  struct Entry {
    Mapped value;
    typename std::list<const Key*>::iterator place;
  };

  size_t capacity_;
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
