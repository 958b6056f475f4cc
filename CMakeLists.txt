cmake_minimum_required(VERSION 3.22)
project(Aliquot VERSION 0.1.0 LANGUAGES CXX)

option(ALIQUOT_ENGINE "Build the parts that need torch" ON)
option(ALIQUOT_PYTHON "Build the Python binding" ON)
option(ALIQUOT_TESTS "Build the tests of the parts that need no torch" OFF)
set(ALIQUOT_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")
set(ALIQUOT_TORCH_DIR "" CACHE PATH "The torch package or libtorch; by default, Python's")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra)
if(ALIQUOT_SANITIZE)
  add_compile_options(-fsanitize=${ALIQUOT_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${ALIQUOT_SANITIZE})
endif()
if(ALIQUOT_SANITIZE MATCHES "address")
  # Optimizing its checks takes minutes, and saves the tests seconds.
  add_compile_options(-Og)
endif()

find_program(ALIQUOT_CCACHE ccache)
if(ALIQUOT_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # These let a checkout in another folder hit the cache. Files with a precompiled header hit it
  # only in the same folder.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" CCACHE_NOHASHDIR=1
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
      "${ALIQUOT_CCACHE}")
endif()

find_package(Threads REQUIRED)
include(cmake/Headers.cmake)
include(cmake/Joined.cmake)
include(cmake/Core.cmake)
if(ALIQUOT_ENGINE)
  include(cmake/Engine.cmake)
endif()
if(ALIQUOT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
