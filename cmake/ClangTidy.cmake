# The target `tidy`. Each file's check depends on its object file, so it runs again only when the
# file or one of its headers has changed.

find_program(CLANG_TIDY NAMES clang-tidy-22 clang-tidy-19 clang-tidy REQUIRED)
file(REAL_PATH "${CLANG_TIDY}" tidy_program)
cmake_path(REPLACE_FILENAME tidy_program clang++ OUTPUT_VARIABLE clang)

# clang cannot read GCC's precompiled headers, and takes one of its own that lies beside them.
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
separate_arguments(build_flags UNIX_COMMAND "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${build_type}}")
foreach(target torch_ort_core torch_ort)
  set(header "${PROJECT_BINARY_DIR}/CMakeFiles/${target}.dir/cmake_pch.hxx")
  set(${target}_pch "${header}.pch")
  set(folders "$<FILTER:$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>,EXCLUDE,^/usr/include$>")
  add_custom_command(
    OUTPUT "${header}.pch"
    COMMAND "${clang}" -w -std=gnu++${CMAKE_CXX_STANDARD} -fPIC -fvisibility=hidden ${build_flags}
            "$<TARGET_PROPERTY:${target},COMPILE_OPTIONS>"
            "-D$<JOIN:$<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>,;-D>"
            "-isystem$<JOIN:${folders},;-isystem>"
            -fpch-instantiate-templates -MD -MF "${header}.pch.d"
            -x c++-header "${header}" -o "${header}.pch"
    DEPENDS "${tidy_program}"
    DEPFILE "${header}.pch.d"
    COMMAND_EXPAND_LISTS VERBATIM
    COMMENT "Precompiling the headers of ${target} for clang-tidy")
endforeach()

set(stamps)
foreach(target torch_ort_core torch_ort torch_ort_gpu ${newest_simd} ${test_programs})
  if(NOT TARGET ${target})
    continue()
  endif()
  get_target_property(sources ${target} SOURCES)
  # Generated code is left out, but for the files that bring in the rules.
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  list(FILTER sources EXCLUDE REGEX "/kernels\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source STEM stem)
    cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE shown)
    string(MAKE_C_IDENTIFIER "${shown}" name)
    set(stamp "${PROJECT_BINARY_DIR}/tidy/${name}")
    # clang cannot read GCC's OpenMP header.
    add_custom_command(
      OUTPUT "${stamp}"
      COMMAND "${CLANG_TIDY}" --quiet --extra-arg=-fno-openmp
              -p "${PROJECT_BINARY_DIR}" "--config-file=${PROJECT_SOURCE_DIR}/.clang-tidy" "${source}"
      COMMAND "${CMAKE_COMMAND}" -E touch "${stamp}"
      DEPENDS .clang-tidy ${${target}_pch}
              "$<FILTER:$<TARGET_OBJECTS:${target}>,INCLUDE,/${stem}\\.cpp\\.o$>"
      COMMENT "clang-tidy ${shown}")
    list(APPEND stamps "${stamp}")
  endforeach()
endforeach()
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/tidy")
add_custom_target(tidy DEPENDS ${stamps})
