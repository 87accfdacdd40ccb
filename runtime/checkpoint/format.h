#pragma once

// The checkpoint format, which docs/checkpoints.md lays out. A file that is not a whole checkpoint
// of a known version is a std::invalid_argument that names the cause.

#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "runtime/checkpoint/file.h"

namespace torch_ort::checkpoint {

using Properties = std::map<std::string, std::variant<int64_t, double, std::string>>;

struct Entry {
  std::string name;
  int32_t data_type;  // TensorProto.DataType
  std::vector<int64_t> shape;
};

struct Index {
  std::vector<Entry> entries;
  Properties properties;
};

// `data` gives an entry's bytes, which must stay valid until it is called again.
void write(const std::filesystem::path& path, const Index& index,
           const std::function<std::string_view(const Entry&)>& data);

class Reader {
 public:
  // Verifies the whole file, and holds none of its tensors.
  explicit Reader(const std::filesystem::path& path);

  const Index& index() const { return index_; }
  size_t size_of(const std::string& name) const { return blocks_.at(name).bytes; }
  void read(const std::string& name, char* to) const;

 private:
  struct Block {
    std::string description;
    uint32_t number;
    uint64_t offset;
    uint64_t bytes;
  };

  void require(bool condition, const std::string& cause) const;
  Block read_header() const;
  Block next_block(const Block& previous, std::string description, uint64_t bytes) const;
  void verify(const Block& block, char* to = nullptr) const;

  File file_;
  Index index_;
  std::map<std::string, Block> blocks_;
};

}  // namespace torch_ort::checkpoint
