# cmake -S . -B build -DCMAKE_PREFIX_PATH="$(python -c 'import torch_ort; print(torch_ort.cmake_prefix_path)')"
cmake_minimum_required(VERSION 3.25)
project(fit_line LANGUAGES CXX)

find_package(torch_ort REQUIRED)
add_executable(fit_line fit_line.cpp)
target_link_libraries(fit_line PRIVATE torch_ort::torch_ort)
target_compile_definitions(fit_line PRIVATE ONNXRUNTIME_LIBRARY="${torch_ort_ONNXRUNTIME_LIBRARY}")
