# libaliquot, its CMake package and the Python binding. All install into the Python package's folder.
if(ALIQUOT_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
endif()
if(NOT ALIQUOT_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE ALIQUOT_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
include(cmake/FindAliquotTorch.cmake)
if(ALIQUOT_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Aliquot needs torch 2.11 or later; this is ${ALIQUOT_TORCH_VERSION}.")
endif()

set(with_all_operators src/api/cpp_interface.cpp src/api/cpp_optimizer.cpp
  src/internals/matmul_nodes.cpp)
add_library(aliquot SHARED ${with_all_operators})
# All that the core has not taken.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" src/*/*.cpp)
get_target_property(core_sources aliquot_core SOURCES)
list(REMOVE_ITEM sources ${core_sources} ${with_all_operators})
list(FILTER sources EXCLUDE REGEX "^src/kernels/")
aliquot_add_by_folder(aliquot ${sources})
target_include_directories(aliquot PRIVATE include src)
if(NOT EXISTS "${ALIQUOT_TORCH_INCLUDE}/gloo/context.h")
  target_include_directories(aliquot SYSTEM BEFORE PRIVATE cmake/gloo_declarations)
endif()
# Some of torch's classes have members that exist only without NDEBUG, and torch was built with it.
set(torch_definitions NDEBUG USE_DISTRIBUTED USE_C10D_GLOO AT_PER_OPERATOR_HEADERS)
target_compile_definitions(aliquot PRIVATE ${torch_definitions})
target_link_libraries(aliquot PUBLIC Aliquot::torch PRIVATE Threads::Threads aliquot_cuda)
# Torch has a CUDA runtime of its own, which may be of another version.
target_link_options(aliquot PRIVATE -Wl,--exclude-libs,libcudart_static.a)
# Every operator passes through many short functions, which would otherwise be called through the PLT.
target_compile_options(aliquot PRIVATE -fno-semantic-interposition -fvisibility-inlines-hidden -fno-plt)
# at::parallel_for is inline OpenMP. The runtime that is loaded is the one that torch ships.
target_compile_options(aliquot PRIVATE -fopenmp)
target_link_options(aliquot PRIVATE -fopenmp)
# All of the core, since the binding calls parts that the library does not.
target_link_libraries(aliquot PRIVATE -Wl,--whole-archive aliquot_core -Wl,--no-whole-archive)
set(precompiled <ATen/core/Tensor.h> <ATen/core/ivalue.h> <ATen/TensorOperators.h>)
target_precompile_headers(aliquot PRIVATE ${precompiled})
# Its bytes differ from one build to the next, so ccache hashes this file in its place.
file(SHA256 "${ALIQUOT_TORCH_INCLUDE}/ATen/core/TensorBody.h" tensor_header)
file(CONFIGURE OUTPUT CMakeFiles/aliquot.dir/cmake_pch.hxx.gch.sum
     CONTENT "${ALIQUOT_TORCH_VERSION} ${tensor_header} ${precompiled}\n")
set_source_files_properties(${with_all_operators} PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -UAT_PER_OPERATOR_HEADERS)

# The package has a folder for each release of torch, and picks one when it is imported.
set(prefix "")
if(ALIQUOT_PYTHON)
  set(prefix "_engines/${ALIQUOT_TORCH_VERSION}/")
  set_property(TARGET aliquot PROPERTY INSTALL_RPATH "$ORIGIN/../../../../torch/lib")
endif()
if(NOT ALIQUOT_RELOCATABLE)
  set(fallback_torch_dir "${ALIQUOT_TORCH_DIR}")
  set_property(TARGET aliquot APPEND PROPERTY INSTALL_RPATH "${ALIQUOT_TORCH_LIB}")
endif()
set(served_releases ${ALIQUOT_TORCH_VERSION} ${ALIQUOT_TORCH_PATCHES})

configure_file(cmake/AliquotConfig.cmake.in AliquotConfig.cmake @ONLY)
install(TARGETS aliquot EXPORT AliquotTargets LIBRARY DESTINATION ${prefix}lib
        INCLUDES DESTINATION ${prefix}include)
install(EXPORT AliquotTargets NAMESPACE Aliquot:: DESTINATION ${prefix}lib/cmake/Aliquot)
install(FILES "${PROJECT_BINARY_DIR}/AliquotConfig.cmake" cmake/FindAliquotTorch.cmake
        cmake/nccl_backend.cpp DESTINATION ${prefix}lib/cmake/Aliquot)
install(DIRECTORY include/ DESTINATION ${prefix}include)

if(ALIQUOT_PYTHON)
  # With the pybind11 that torch ships, as tensors and stores cross between the two.
  Python_add_library(_engine MODULE WITH_SOABI)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" python/binding/*.cpp)
  aliquot_add_by_folder(_engine ${sources})
  find_library(ALIQUOT_TORCH_PYTHON torch_python REQUIRED NO_DEFAULT_PATH
               PATHS "${ALIQUOT_TORCH_DIR}/lib" "${ALIQUOT_TORCH_LIB}")
  target_include_directories(_engine PRIVATE include src)
  target_compile_definitions(_engine PRIVATE ${torch_definitions})
  target_link_libraries(_engine PRIVATE aliquot "${ALIQUOT_TORCH_PYTHON}")
  set_target_properties(_engine PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _engine LIBRARY DESTINATION ${prefix})

  # Only this file tells a nightly build or a fork from the release whose number its headers have.
  file(READ "${ALIQUOT_TORCH_DIR}/version.py" about_torch)
  string(REGEX REPLACE ".*\n__version__ = ['\"]([^+'\"]*).*" "\\1" version "\n${about_torch}")
  string(REGEX REPLACE ".*\ngit_version = ['\"]([^'\"]*).*" "\\1" commit "\n${about_torch}")
  file(CONFIGURE OUTPUT _built_with.py
       CONTENT "ENGINES = {'@version@': ('@commit@', '@ALIQUOT_TORCH_VERSION@')}\n" @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/_built_with.py" DESTINATION .)
endif()
