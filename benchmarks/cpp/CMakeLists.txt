find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  include(FetchContent)
  set(BENCHMARK_ENABLE_TESTING OFF)
  FetchContent_Declare(benchmark GIT_REPOSITORY https://github.com/google/benchmark GIT_TAG v1.9.1)
  FetchContent_MakeAvailable(benchmark)
endif()

add_executable(core_benchmarks collectives.cpp kernels.cpp)
target_include_directories(core_benchmarks PRIVATE "${PROJECT_SOURCE_DIR}")
# So that the loop which measures the memory is as wide as the kernels' are.
target_compile_options(core_benchmarks PRIVATE -O3)
target_link_libraries(core_benchmarks PRIVATE aliquot_core benchmark::benchmark_main)
