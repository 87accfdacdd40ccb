# cmake -S . -B build -DCMAKE_PREFIX_PATH=<the folder with ONNX Runtime's include and lib>
cmake_minimum_required(VERSION 3.25)
project(serve LANGUAGES CXX)

find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h
  PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

add_executable(serve serve.cpp)
target_compile_features(serve PRIVATE cxx_std_17)
target_include_directories(serve SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
target_link_libraries(serve PRIVATE "${ONNXRUNTIME_LIBRARY}")
# conda's ONNX Runtime needs symbols from its own libstdc++, which is found when the program runs.
target_link_options(serve PRIVATE LINKER:--allow-shlib-undefined)
