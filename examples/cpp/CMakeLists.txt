# cmake -S . -B build -DCMAKE_PREFIX_PATH="$(python -c 'import torch_ort; print(torch_ort.cmake_prefix_path)')"
cmake_minimum_required(VERSION 3.25)
project(classifier LANGUAGES CXX)

find_package(torch_ort REQUIRED)
add_executable(classifier classifier.cpp)
target_link_libraries(classifier PRIVATE torch_ort::torch_ort)
target_compile_definitions(classifier PRIVATE ONNXRUNTIME_LIBRARY="${torch_ort_ONNXRUNTIME_LIBRARY}")
