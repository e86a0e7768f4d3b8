# Runs first when pip builds the whole project. It names all that pip cannot supply in one message,
# and finds the nvcc that pip has supplied.

set(missing "")
macro(need_header header package)
  unset(found)
  find_path(found "${header}" NO_CACHE)
  if(NOT found)
    list(APPEND missing "${package}")
  endif()
endmacro()
need_header(boost/beast.hpp libboost-dev)
need_header(CLI/CLI.hpp libcli11-dev)
need_header(fmt/format.h libfmt-dev)
need_header(nlohmann/json.hpp nlohmann-json3-dev)
need_header(spdlog/spdlog.h libspdlog-dev)
need_header(ucp/api/ucp.h libucx-dev)
unset(found)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import sysconfig; print(sysconfig.get_path('include', 'posix_prefix'))"
  OUTPUT_VARIABLE python_headers OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${python_headers}/Python.h")
  list(APPEND missing python3-dev)
endif()

set(remedies "")
if(missing)
  list(JOIN missing " " missing)
  string(APPEND remedies "\n  sudo apt-get install ${missing}")
endif()

file(STRINGS "${PROJECT_SOURCE_DIR}/src/text/bridge/Cargo.toml" needed REGEX "^rust-version")
string(REGEX MATCH "[0-9.]+" needed "${needed}")
find_program(WARPLOOM_CARGO cargo HINTS "$ENV{HOME}/.cargo/bin")
execute_process(COMMAND "${WARPLOOM_CARGO}" --version OUTPUT_VARIABLE installed ERROR_QUIET)
string(REGEX MATCH "[0-9.]+" installed "${installed}")
if("0${installed}" VERSION_LESS needed)
  string(APPEND remedies "\n  install Rust ${needed} or newer, with rustup or from your system")
endif()

if(remedies)
  message(FATAL_ERROR "Building Warploom needs more than pip can install. Do this, then try again "
                      "(the names are Debian's and Ubuntu's):${remedies}\n")
endif()

# pip's build environment is new each time, so the answer stays out of the cache.
if(WARPLOOM_CUDA AND NOT WARPLOOM_CUDA_ROOT)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import nvidia.cu13 as c; print(c.__path__[0])"
                  OUTPUT_VARIABLE WARPLOOM_CUDA_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
