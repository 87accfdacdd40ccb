# Finds PyTorch, ONNX's protobuf schema and ONNX Runtime's headers.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)

function(ask_python variable package expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ${package}; print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "The build needs the Python package '${package}'. Install it, and pass "
                        "--no-build-isolation to pip.")
  endif()
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

# PyTorch's own CMake package insists on a CUDA compiler, which nothing here needs.
ask_python(torch_facts torch "torch.__path__[0], torch.__version__, sep=';'")
list(GET torch_facts 0 TORCH_ROOT)
list(GET torch_facts 1 TORCH_VERSION)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "torch_ort needs PyTorch 2.11 or newer, but this is ${TORCH_VERSION}.")
endif()
# The headers are beside the real libraries, which conda keeps outside the package.
file(REAL_PATH "${TORCH_ROOT}/lib/libc10.so" c10_library)
get_filename_component(torch_include "${c10_library}/../../include" ABSOLUTE)
add_library(torch::cpu INTERFACE IMPORTED)
target_include_directories(torch::cpu INTERFACE
  "${torch_include}" "${torch_include}/torch/csrc/api/include")
target_compile_definitions(torch::cpu INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(torch::cpu INTERFACE
  "${TORCH_ROOT}/lib/libtorch_cpu.so" "${TORCH_ROOT}/lib/libc10.so")

find_package(fmt QUIET)
find_package(Protobuf CONFIG QUIET)  # only this knows what newer versions depend on
if(NOT Protobuf_FOUND)
  find_package(Protobuf QUIET)
endif()
find_package(ZLIB QUIET)
if(NOT fmt_FOUND OR NOT Protobuf_FOUND OR NOT TARGET protobuf::protoc OR NOT ZLIB_FOUND)
  message(FATAL_ERROR "The build needs fmt, protobuf and zlib. On Debian or Ubuntu: "
                      "apt-get install libfmt-dev libprotobuf-dev protobuf-compiler zlib1g-dev")
endif()
ask_python(ONNX_ROOT onnx "onnx.__path__[0]")

# The onnxruntime wheel has the library but not the headers. conda-forge's package has them.
set(onnxruntime_package "onnxruntime-cpp ==1.24.2 *cpu")
set(onnxruntime_prefix "${PROJECT_BINARY_DIR}/onnxruntime")
macro(find_onnxruntime_headers)
  find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h
    HINTS ENV ONNXRUNTIME_INCLUDE_DIR "${onnxruntime_prefix}/include"
    PATH_SUFFIXES onnxruntime onnxruntime/core/session)
endmacro()
find_onnxruntime_headers()
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  message(STATUS "Fetching ONNX Runtime's headers from conda-forge")
  set(fetcher "${PROJECT_BINARY_DIR}/fetcher")
  execute_process(COMMAND "${Python_EXECUTABLE}" -m pip install --quiet --upgrade
                          --target "${fetcher}" "py-rattler==0.30.*")
  execute_process(COMMAND "${CMAKE_COMMAND}" -E env "PYTHONPATH=${fetcher}" "${Python_EXECUTABLE}"
                          "${CMAKE_CURRENT_LIST_DIR}/fetch_package.py" "${onnxruntime_package}"
                          "${onnxruntime_prefix}")
  find_onnxruntime_headers()
endif()
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  string(CONCAT advice "ONNX Runtime's headers could not be fetched. Set the environment variable "
         "ONNXRUNTIME_INCLUDE_DIR to the folder that holds onnxruntime_c_api.h, 1.24 or newer.")
  if(TORCH_ORT_TESTS)
    message(FATAL_ERROR "${advice}")
  endif()
  message(WARNING "Building without ONNX Runtime's providers as executors. ${advice}")
endif()
