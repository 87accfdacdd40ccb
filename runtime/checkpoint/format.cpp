#include "runtime/checkpoint/format.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <onnx-ml.pb.h>
#include <zlib.h>

#include <array>
#include <bit>

namespace torch_ort::checkpoint {
namespace {

using onnx::AttributeProto;
using onnx::TensorProto;

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kVersion = 1;
constexpr std::array kMagic{'T', 'O', 'R', 'T', 'C', 'K', 'P', 'T'};
constexpr uint64_t kChunkBytes = uint64_t{1} << 20;
// By TensorProto.DataType. Those that a checkpoint cannot hold have 0.
constexpr std::array<uint64_t, 21> kItemBytes{0, 4, 1, 1, 2,  2, 4, 8, 0, 1, 2,
                                              8, 4, 8, 8, 16, 2, 1, 1, 1, 1};

struct [[gnu::packed]] Header {
  std::array<char, 8> magic;
  uint32_t version;
  uint64_t index_bytes;
};

template <class T>
std::span<char> bytes_of(T& value) {
  return {reinterpret_cast<char*>(&value), sizeof(T)};
}

uint32_t extend(uint32_t checksum, std::span<const char> bytes) {
  if (bytes.empty()) return checksum;  // zlib would start afresh on a null pointer
  return crc32_z(checksum, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

std::optional<uint64_t> byte_count(const Entry& entry) {
  if (static_cast<size_t>(entry.data_type) >= kItemBytes.size()) return std::nullopt;
  uint64_t bytes = kItemBytes.at(entry.data_type);
  if (bytes == 0) return std::nullopt;
  for (const int64_t size : entry.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return std::nullopt;
  }
  return bytes;
}

std::string serialize(const Index& index) {
  onnx::GraphProto graph;
  for (const auto& [name, data_type, shape] : index.entries) {
    TensorProto& tensor = *graph.add_initializer();
    tensor.set_name(name);
    tensor.set_data_type(data_type);
    tensor.mutable_dims()->Add(shape.begin(), shape.end());
  }
  onnx::NodeProto& bag = *graph.add_node();
  for (const auto& [name, value] : index.properties) {
    AttributeProto& attribute = *bag.add_attribute();
    attribute.set_name(name);
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      attribute.set_type(AttributeProto::INT);
      attribute.set_i(*integer);
    } else if (const auto* real = std::get_if<double>(&value)) {
      attribute.set_type(AttributeProto::TENSOR);  // a FLOAT has 32 bits
      attribute.mutable_t()->set_data_type(TensorProto::DOUBLE);
      attribute.mutable_t()->add_double_data(*real);
    } else {
      attribute.set_type(AttributeProto::STRING);
      attribute.set_s(std::get<std::string>(value));
    }
  }
  return graph.SerializeAsString();
}

std::optional<Index> parse(const std::string& bytes) {
  onnx::GraphProto graph;
  if (!graph.ParseFromString(bytes) || graph.node_size() != 1) return std::nullopt;
  Index index;
  for (const TensorProto& tensor : graph.initializer()) {
    index.entries.push_back(
        {tensor.name(), tensor.data_type(), {tensor.dims().begin(), tensor.dims().end()}});
  }
  for (const AttributeProto& attribute : graph.node(0).attribute()) {
    auto& value = index.properties[attribute.name()];
    if (attribute.type() == AttributeProto::INT) {
      value = attribute.i();
    } else if (attribute.type() == AttributeProto::STRING) {
      value = attribute.s();
    } else if (attribute.t().double_data_size() == 1) {
      value = attribute.t().double_data(0);
    } else {
      return std::nullopt;
    }
  }
  return index;
}

}  // namespace

void write(const std::filesystem::path& path, const Index& index,
           const std::function<std::string_view(const Entry&)>& data) {
  Replacement replacement(path);
  uint32_t number = 0;
  const auto add_block = [&](std::span<const char> bytes) {
    uint32_t checksum = extend(number++, bytes);
    replacement.draft().append({bytes.data(), bytes.size()});
    replacement.draft().append({bytes_of(checksum).data(), sizeof(checksum)});
  };
  const std::string serialized = serialize(index);
  Header header{kMagic, kVersion, serialized.size()};
  add_block(bytes_of(header));
  add_block(serialized);
  for (const Entry& entry : index.entries) add_block(data(entry));
  replacement.commit();
}

Reader::Reader(const std::filesystem::path& path) : file_(path, O_RDONLY) {
  Block block = read_header();
  verify(block);  // before its length is believed
  std::string bytes(block.bytes, '\0');
  verify(block, bytes.data());
  auto index = parse(bytes);
  require(index.has_value(), "its index is malformed");
  index_ = std::move(*index);
  for (const Entry& entry : index_.entries) {
    const std::string description = fmt::format("the tensor '{}'", entry.name);
    const auto count = byte_count(entry);
    require(count.has_value(), description + " has an impossible dtype or shape");
    block = next_block(block, description, *count);
    require(blocks_.emplace(entry.name, block).second, description + " comes twice");
  }
  require(file_.size() == block.offset + block.bytes + sizeof(uint32_t),
          "it has been altered: more bytes follow its last tensor");
  for (const Entry& entry : index_.entries) verify(blocks_.at(entry.name));
}

void Reader::read(const std::string& name, char* to) const { verify(blocks_.at(name), to); }

void Reader::require(bool condition, const std::string& cause) const {
  if (condition) return;
  throw std::invalid_argument(fmt::format("cannot load {}: {}", file_.path().string(), cause));
}

// Returns the index's block.
Reader::Block Reader::read_header() const {
  Header header{kMagic, kVersion, 0};
  file_.read(0, bytes_of(header).first(std::min<uint64_t>(file_.size(), sizeof(header))));
  require(header.magic == kMagic, "it is not a torch_ort checkpoint");
  require(file_.size() >= sizeof(header) + sizeof(uint32_t), "it is truncated in its header");
  const uint32_t version = header.version;
  require(version <= kVersion,
          fmt::format("it has format version {}, which is newer than the {} of this torch_ort",
                      version, kVersion));
  const Block block{"its header", 0, 0, sizeof(header)};
  verify(block);
  return next_block(block, "its index", header.index_bytes);
}

Reader::Block Reader::next_block(const Block& previous, std::string description,
                                 uint64_t bytes) const {
  const uint64_t offset = previous.offset + previous.bytes + sizeof(uint32_t);
  const uint64_t left = file_.size() - offset;
  require(
      left >= sizeof(uint32_t) && bytes <= left - sizeof(uint32_t),
      fmt::format("it is truncated: {} has {} bytes, but {} are left", description, bytes, left));
  return {std::move(description), previous.number + 1, offset, bytes};
}

void Reader::verify(const Block& block, char* to) const {
  std::vector<char> scratch(to == nullptr ? std::min(block.bytes, kChunkBytes) : 0);
  uint32_t checksum = block.number;
  for (uint64_t done = 0; done < block.bytes; done += kChunkBytes) {
    const std::span chunk(to == nullptr ? scratch.data() : to + done,
                          std::min(block.bytes - done, kChunkBytes));
    file_.read(block.offset + done, chunk);
    checksum = extend(checksum, chunk);
  }
  uint32_t stored = 0;
  file_.read(block.offset + block.bytes, bytes_of(stored));
  require(stored == checksum,
          fmt::format("it has been altered: the checksum of {} is wrong", block.description));
}

}  // namespace torch_ort::checkpoint
