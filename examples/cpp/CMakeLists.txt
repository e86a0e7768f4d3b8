cmake_minimum_required(VERSION 3.22)
project(generate LANGUAGES CXX)

find_package(warploom REQUIRED)
add_executable(generate generate.cpp)
target_compile_features(generate PRIVATE cxx_std_20)
target_link_libraries(generate PRIVATE warploom::warploom)
