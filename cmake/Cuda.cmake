# The CUDA kernels, if there is a compiler for them. They need no torch, and their runtime is linked
# in, so the library still loads on a machine without a driver.
set(ALIQUOT_CUDA "$ENV{ALIQUOT_CUDA}" CACHE STRING "ON demands nvcc and OFF ignores it")

if(NOT ALIQUOT_CUDA STREQUAL "OFF")
  if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # GPUs after these compile the last one's intermediate code when they first load it.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_says)
    string(REGEX MATCH "release ([0-9]+)" nvcc_says "${nvcc_says}")
  endif()
  # nvcc has C++20 from 12 on.
  if(CMAKE_CUDA_COMPILER AND CMAKE_MATCH_1 GREATER_EQUAL 12)
    set(with_cuda ON)
  elseif(ALIQUOT_CUDA STREQUAL "ON")
    message(FATAL_ERROR "ALIQUOT_CUDA is ON, but there is no working nvcc of CUDA 12 or later.")
  endif()
endif()

if(with_cuda)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  # CMake knows these from 3.25.2 on.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  add_library(aliquot_cuda STATIC src/kernels/cuda.cu)
  set_target_properties(aliquot_cuda PROPERTIES CUDA_STANDARD 20)
  # Without fused multiply-add, as on the CPU.
  target_compile_options(aliquot_cuda PRIVATE -fmad=false --expt-relaxed-constexpr)
else()
  add_library(aliquot_cuda STATIC src/kernels/no_cuda.cpp)
endif()
target_include_directories(aliquot_cuda PRIVATE include src)
