// What differs between operating systems for a program: its terminal, signals and parent.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace warploom {

// For `main` to call first. From then on the standard streams carry UTF-8, byte for byte. On
// Windows, Ctrl-Break stands for SIGTERM.
void prepare_process();

bool stderr_is_terminal();

// The next line of standard input, without its '\n'. None at the end, or after Ctrl-D.
std::optional<std::string> read_input_line();

void set_environment_variable(const std::string& name, const std::string& value);

// Those by which a user or the system asks a program to end.
std::vector<int> stop_signals();

// A write to a pipe that has no reader then fails, instead of ending the process.
void survive_broken_pipes();

// Raises SIGINT when the process that started this one has ended.
void interrupt_when_parent_ends();

}  // namespace warploom
