#include "backend/checkpoint.h"

#include <torch/custom_class.h>
#include <torch/library.h>

#include <algorithm>
#include <array>

#include "backend/bytes.h"
#include "backend/device/device.h"
#include "backend/value_errors.h"
#include "runtime/aten/memory.h"
#include "runtime/checkpoint/file.h"
#include "runtime/checkpoint/initializers.h"

namespace torch_ort {
namespace {

constexpr auto kNone = at::ScalarType::Undefined;
// By TensorProto.DataType.
constexpr std::array kDTypes{kNone,
                             at::kFloat,
                             at::kByte,
                             at::kChar,
                             at::kUInt16,
                             at::kShort,
                             at::kInt,
                             at::kLong,
                             kNone,
                             at::kBool,
                             at::kHalf,
                             at::kDouble,
                             at::kUInt32,
                             at::kUInt64,
                             at::kComplexFloat,
                             at::kComplexDouble,
                             at::kBFloat16,
                             at::kFloat8_e4m3fn,
                             at::kFloat8_e4m3fnuz,
                             at::kFloat8_e5m2,
                             at::kFloat8_e5m2fnuz};

checkpoint::Entry entry_of(const std::string& name, const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_meta(),
                    "a checkpoint cannot hold '", name, "', which is not a dense tensor");
  const auto* found = std::ranges::find(kDTypes, tensor.scalar_type());
  TORCH_CHECK_VALUE(found != kDTypes.end(), "a checkpoint cannot hold '", name,
                    "', whose dtype is ", tensor.scalar_type());
  return {name, static_cast<int32_t>(found - kDTypes.begin()), tensor.sizes().vec()};
}

at::Tensor dense_on_cpu(const at::Tensor& tensor) {
  const at::Tensor native = tensor.is_privateuseone() ? backend::materialize(tensor) : tensor;
  const backend::NativeWork work(tensor.device());
  return native.resolve_conj().resolve_neg().contiguous().cpu();
}

at::Tensor read(const checkpoint::Reader& reader, const checkpoint::Entry& entry) {
  at::Tensor tensor = at::detail::empty_cpu(entry.shape, kDTypes.at(entry.data_type));
  reader.read(entry.name, static_cast<char*>(tensor.mutable_data_ptr()));
  return tensor;
}

// Python takes one tensor at a time, so that it never holds a whole checkpoint twice.
class CheckpointFile : public torch::CustomClassHolder {
 public:
  explicit CheckpointFile(const std::string& path) : reader_(path) {}

  // Each tensor's name, and a meta tensor like it.
  c10::Dict<std::string, at::Tensor> contents() const {
    c10::Dict<std::string, at::Tensor> contents;
    for (const auto& [name, data_type, shape] : reader_.index().entries) {
      contents.insert(name, at::detail::empty_meta(shape, kDTypes.at(data_type)));
    }
    return contents;
  }

  at::Tensor tensor(int64_t position) const {
    return read(reader_, reader_.index().entries.at(position));
  }

  c10::IValue properties() const {
    std::vector<c10::IValue> pairs;
    for (const auto& [name, value] : reader_.index().properties) {
      const auto boxed = std::visit([](const auto& each) { return c10::IValue(each); }, value);
      pairs.emplace_back(c10::ivalue::Tuple::create(name, boxed));
    }
    return c10::ivalue::Tuple::create(std::move(pairs));
  }

 private:
  checkpoint::Reader reader_;
};

// Python makes its own kind of error from it.
int64_t errno_of(const std::function<void()>& write) {
  try {
    write();
  } catch (const std::system_error& error) {
    return error.code().value();
  }
  return 0;
}

// Python writes the draft itself. The methods that can fail return an errno.
class Replacement : public torch::CustomClassHolder {
 public:
  int64_t begin(const std::string& path) {
    return errno_of([&] { file_.emplace(path); });
  }
  std::string draft() const { return file_.value().draft().path(); }
  int64_t commit() {
    return errno_of([&] { file_.value().commit(); });
  }
  void discard() { file_.reset(); }

 private:
  std::optional<checkpoint::Replacement> file_;
};

int64_t save_from_python(const std::string& path, const c10::Dict<std::string, at::Tensor>& tensors,
                         const c10::Dict<std::string, int64_t>& integers,
                         const c10::Dict<std::string, double>& reals,
                         const c10::Dict<std::string, std::string>& texts) {
  Checkpoint checkpoint;
  const auto copy = [](const auto& from, auto& to) {
    for (const auto& item : from) to.emplace(item.key(), item.value());
  };
  copy(tensors, checkpoint.tensors);
  copy(integers, checkpoint.properties);
  copy(reals, checkpoint.properties);
  copy(texts, checkpoint.properties);
  return errno_of([&] { save_checkpoint(path, checkpoint); });
}

TORCH_LIBRARY_FRAGMENT(torch_ort, m) {
  m.def("save_checkpoint", save_from_python);
  m.class_<Replacement>("Replacement")
      .def(torch::init<>())
      .def("begin", &Replacement::begin)
      .def("draft", &Replacement::draft)
      .def("commit", &Replacement::commit)
      .def("discard", &Replacement::discard);
  m.def("load_checkpoint_to_model", [](const std::string& path, const at::Tensor& model) {
    return backend::with_value_errors([&] {
      return backend::tensor_of_bytes(load_checkpoint_to_model(path, backend::bytes_in(model)));
    });
  });
  m.class_<CheckpointFile>("CheckpointFile")
      .def(torch::init<std::string>())
      .def("contents", &CheckpointFile::contents)
      .def("tensor", &CheckpointFile::tensor)
      .def("properties", &CheckpointFile::properties);
}

}  // namespace

void save_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint) {
  checkpoint::Index index{{}, checkpoint.properties};
  for (const auto& [name, tensor] : checkpoint.tensors)
    index.entries.push_back(entry_of(name, tensor));
  at::Tensor current;
  checkpoint::write(path, index, [&](const checkpoint::Entry& entry) {
    current = dense_on_cpu(checkpoint.tensors.at(entry.name));
    return backend::bytes_in(current);
  });
}

Checkpoint load_checkpoint(const std::filesystem::path& path) {
  const checkpoint::Reader reader(path);
  Checkpoint checkpoint{{}, reader.index().properties};
  for (const checkpoint::Entry& entry : reader.index().entries) {
    checkpoint.tensors.emplace(entry.name, read(reader, entry));
  }
  return checkpoint;
}

std::string load_checkpoint_to_model(const std::filesystem::path& path, std::string_view model) {
  return checkpoint::replace_initializers(checkpoint::Reader(path), model);
}

}  // namespace torch_ort
