// The program's manifest makes its arguments and its environment UTF-8.
#include <windows.h>
// These need windows.h.
#include <fcntl.h>
#include <io.h>
#include <tlhelp32.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <system_error>
#include <thread>

#include "base/error.h"
#include "base/process.h"

namespace warploom {
namespace {

constexpr wchar_t kCtrlD = 4;
constexpr wchar_t kCtrlZ = 26;
constexpr size_t kConsoleBufferBytes = 16 << 10;

bool is_console(DWORD stream) {
  DWORD mode = 0;
  return GetConsoleMode(GetStdHandle(stream), &mode) != 0;
}

BOOL WINAPI on_console_event(DWORD event) {
  return event == CTRL_BREAK_EVENT && std::raise(SIGTERM) == 0;
}

std::string to_utf8(const std::wstring& text) {
  std::string bytes(3 * text.size(), '\0');
  bytes.resize(WideCharToMultiByte(CP_UTF8, 0, text.data(), static_cast<int>(text.size()),
                                   bytes.data(), static_cast<int>(bytes.size()), nullptr, nullptr));
  return bytes;
}

// Read as bytes, Windows 10's console gives nothing but ASCII in UTF-8.
std::optional<std::string> read_console_line() {
  CONSOLE_READCONSOLE_CONTROL control{.nLength = sizeof(control), .dwCtrlWakeupMask = 1U << kCtrlD};
  std::wstring line;
  while (!line.ends_with(L'\n')) {
    std::array<wchar_t, 4096> part{};
    DWORD count = 0;
    if (!ReadConsoleW(GetStdHandle(STD_INPUT_HANDLE), part.data(), part.size(), &count, &control)) {
      return std::nullopt;
    }
    line.append(part.data(), count);
    if (count == 0 || line.ends_with(kCtrlD) || line.starts_with(kCtrlZ)) return std::nullopt;
  }
  line.pop_back();
  return to_utf8(line);
}

DWORD parent_id() {
  const HANDLE processes = CreateToolhelp32Snapshot(TH32CS_SNAPPROCESS, 0);
  PROCESSENTRY32W entry{.dwSize = sizeof(entry)};
  bool found = Process32FirstW(processes, &entry);
  while (found && entry.th32ProcessID != GetCurrentProcessId()) {
    found = Process32NextW(processes, &entry);
  }
  CloseHandle(processes);
  if (!found) throw Error("cannot find the parent process");
  return entry.th32ParentProcessID;
}

}  // namespace

void prepare_process() {
  for (std::FILE* stream : {stdin, stdout, stderr}) _setmode(_fileno(stream), _O_BINARY);
  // Unbuffered, std::cout and std::cerr would reach the console byte by byte, which tears a
  // character apart. Their writers flush; fmt and the log write to the console directly.
  if (is_console(STD_OUTPUT_HANDLE)) std::setvbuf(stdout, nullptr, _IOFBF, kConsoleBufferBytes);
  // msvcrt.dll would hold back what goes to a pipe.
  std::setvbuf(stderr, nullptr, stderr_is_terminal() ? _IOFBF : _IONBF, kConsoleBufferBytes);
  static const UINT code_page = GetConsoleOutputCP();  // The console outlives the program.
  SetConsoleOutputCP(CP_UTF8);
  std::atexit([] { SetConsoleOutputCP(code_page); });
  const HANDLE errors = GetStdHandle(STD_ERROR_HANDLE);
  if (DWORD mode = 0; GetConsoleMode(errors, &mode)) {
    SetConsoleMode(errors, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
  }
  SetConsoleCtrlHandler(on_console_event, TRUE);
}

bool stderr_is_terminal() { return is_console(STD_ERROR_HANDLE); }

std::optional<std::string> read_input_line() {
  if (is_console(STD_INPUT_HANDLE)) return read_console_line();
  std::string line;
  if (!std::getline(std::cin, line)) return std::nullopt;
  return line;
}

void set_environment_variable(const std::string& name, const std::string& value) {
  _putenv_s(name.c_str(), value.c_str());
}

std::vector<int> stop_signals() { return {SIGINT, SIGTERM}; }

void survive_broken_pipes() {}

void interrupt_when_parent_ends() {
  const HANDLE parent = OpenProcess(SYNCHRONIZE, FALSE, parent_id());
  const bool has_ended = parent == nullptr && GetLastError() == ERROR_INVALID_PARAMETER;
  if (parent == nullptr && !has_ended) {
    throw Error("cannot watch the parent process: {}",
                std::system_category().message(static_cast<int>(GetLastError())));
  }
  std::thread([=] {
    if (!has_ended) WaitForSingleObject(parent, INFINITE);
    std::raise(SIGINT);
  }).detach();
}

}  // namespace warploom
