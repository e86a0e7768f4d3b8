# The wheel's native parts. As a folder of the whole project it takes the engine from that build; by
# itself, from an installation of the program and the SDK on CMAKE_PREFIX_PATH.
cmake_minimum_required(VERSION 3.22)
project(warploom_python LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(warploom CONFIG REQUIRED)
  find_program(program warploom PATHS "${warploom_DIR}/../../../bin"
               NO_DEFAULT_PATH NO_CACHE REQUIRED)
else()
  set(program "$<TARGET_FILE:warploom>")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_DIR
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# With nanobind's runtime in a package of its own, one wheel serves every Python from 3.10 on.
nanobind_add_module(_core BACKEND_MODULE nanobind_backend NB_SUPPRESS_WARNINGS
                    core.cpp ops.cpp upkeep.cpp)
# For cuda/ops/abi.h alone.
target_include_directories(_core PRIVATE ../../src)
target_compile_features(_core PRIVATE cxx_std_20)
target_link_libraries(_core PRIVATE warploom::warploom)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")
nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi
                  PYTHON_PATH "$<TARGET_FILE_DIR:_core>" DEPENDS _core)

install(TARGETS _core LIBRARY DESTINATION warploom COMPONENT python)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_core.pyi" DESTINATION warploom COMPONENT python)
# A wheel cannot hold links, so the library goes by its soname.
install(PROGRAMS "$<TARGET_FILE:warploom::warploom>" DESTINATION warploom COMPONENT python
        RENAME "$<TARGET_SONAME_FILE_NAME:warploom::warploom>")
install(PROGRAMS "${program}" DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT python)
