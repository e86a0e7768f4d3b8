#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "base/process.h"

namespace warploom {

void prepare_process() {}

bool stderr_is_terminal() { return isatty(STDERR_FILENO) != 0; }

std::optional<std::string> read_input_line() {
  std::string line;
  if (!std::getline(std::cin, line)) return std::nullopt;
  return line;
}

void set_environment_variable(const std::string& name, const std::string& value) {
  setenv(name.c_str(), value.c_str(), 1);
}

std::vector<int> stop_signals() { return {SIGINT, SIGTERM, SIGHUP}; }

void survive_broken_pipes() { std::signal(SIGPIPE, SIG_IGN); }

// PR_SET_PDEATHSIG would fire when the parent's thread ends, and apps start children from pools.
void interrupt_when_parent_ends() {
  std::thread([parent = getppid()] {
    while (getppid() == parent) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    std::raise(SIGINT);
  }).detach();
}

}  // namespace warploom
