find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(core_tests
  base_test.cpp
  checkpoint_test.cpp
  coordinator_test.cpp
  hosts_test.cpp
  kernels_test.cpp
  layout_test.cpp
  partition_test.cpp
  planner_test.cpp
  report_test.cpp
  safetensors_test.cpp
  schedule_test.cpp
  swap_test.cpp
  threads_test.cpp)
target_link_libraries(core_tests PRIVATE aliquot_core GTest::gtest_main)

include(GoogleTest)
gtest_discover_tests(core_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
