cmake_minimum_required(VERSION 3.22)
project(AliquotExample LANGUAGES CXX)

find_package(Aliquot REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE Aliquot::aliquot)
