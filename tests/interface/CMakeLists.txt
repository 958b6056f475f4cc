# Built against the installed package, as a user's project is; tests/python/test_programs.py runs it.
cmake_minimum_required(VERSION 3.22)
project(AliquotInterfaceTest LANGUAGES CXX)

find_package(Aliquot REQUIRED)
find_package(GTest REQUIRED)

add_executable(interface_test interface_test.cpp)
target_link_libraries(interface_test PRIVATE Aliquot::aliquot GTest::gtest_main ${CMAKE_DL_LIBS})

# Where there is a CUDA toolkit and a torch for it, this shows that NCCL's back end builds and links.
find_package(Aliquot REQUIRED OPTIONAL_COMPONENTS nccl)
if(TARGET Aliquot::nccl)
  target_link_libraries(interface_test PRIVATE Aliquot::nccl)
endif()
