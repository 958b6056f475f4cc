find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(core_tests)
aliquot_add_by_folder(core_tests
  tests/cpp/arena_test.cpp
  tests/cpp/base_test.cpp
  tests/cpp/checkpoint_test.cpp
  tests/cpp/coordinator_test.cpp
  tests/cpp/hosts_test.cpp
  tests/cpp/kernels_test.cpp
  tests/cpp/layout_test.cpp
  tests/cpp/partition_test.cpp
  tests/cpp/planner_test.cpp
  tests/cpp/report_test.cpp
  tests/cpp/safetensors_test.cpp
  tests/cpp/schedule_test.cpp
  tests/cpp/swap_test.cpp
  tests/cpp/threads_test.cpp)
target_link_libraries(core_tests PRIVATE aliquot_core GTest::gtest_main)

include(GoogleTest)
gtest_discover_tests(core_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
