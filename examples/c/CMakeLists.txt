cmake_minimum_required(VERSION 3.22)
project(generate LANGUAGES C)

find_package(warploom REQUIRED)
add_executable(generate generate.c)
target_compile_features(generate PRIVATE c_std_99)
target_link_libraries(generate PRIVATE warploom::warploom)
