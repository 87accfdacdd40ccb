// Serves a file from torch_ort.export with ONNX Runtime alone: no Python, PyTorch or torch_ort.
//
//   serve model.onnx < rows
//
// The model takes floats of shape (batch, features). Each line that is read holds one row of them,
// and is answered by a line with the model's first output.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <iterator>
#include <sstream>

int main(int count, char** arguments) try {
  if (count != 2) throw std::invalid_argument("usage: serve MODEL.onnx");
  const Ort::Env environment;
  Ort::Session session(environment, arguments[1], Ort::SessionOptions());
  const std::string input_name = session.GetInputNames().at(0);
  const std::string output_name = session.GetOutputNames().at(0);
  const std::array inputs{input_name.c_str()}, outputs{output_name.c_str()};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);

  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream numbers(line);
    std::vector<float> row(std::istream_iterator<float>(numbers), {});
    if (!numbers.eof()) throw std::invalid_argument("Not a row of numbers: " + line);
    const std::array<int64_t, 2> shape{1, static_cast<int64_t>(row.size())};
    const auto input = Ort::Value::CreateTensor(memory, row.data(), row.size(), shape.data(), 2);

    const auto results = session.Run({}, inputs.data(), &input, 1, outputs.data(), 1);
    const auto type = results[0].GetTensorTypeAndShapeInfo();
    if (type.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) {
      throw std::invalid_argument("The output " + output_name + " is not float32.");
    }
    std::copy_n(results[0].GetTensorData<float>(), type.GetElementCount(),
                std::ostream_iterator<float>(std::cout, " "));
    std::cout << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
