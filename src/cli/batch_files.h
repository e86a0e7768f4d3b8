// The input and the output of `warploom batch`, in OpenAI's batch format.
#pragma once

#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/os.h"

namespace warploom {

// A line of the input that is not blank.
struct BatchLine {
  size_t number = 0;  // From 1, as an editor counts.
  // Its result's: a hash of the model's name and the request. So a result says what it answers,
  // wherever the line moves in its file.
  std::string id;
  std::string custom_id = "null";  // As JSON.
  std::string url;
  std::string body;
  std::string problem;  // Why it is no request, if it is none.
};

// Throws InputError unless the file has lines of text.
std::vector<BatchLine> read_batch(const std::filesystem::path& path, std::string_view model);

// One line of the output, without its end. `body` is the route's JSON.
std::string batch_result(const BatchLine& line, std::string_view body);
std::string batch_failure(const BatchLine& line, int status, std::string_view body,
                          std::string_view message);

// Each result is in the file as soon as it is added, so the program may be killed at any time.
class BatchOutput {
 public:
  // Takes up an earlier run's file: its answers stay, and their requests leave `lines`. Its
  // failures and a torn last line go, to be run again. Throws InputError, with the file untouched,
  // if it holds anything else or another run is writing it.
  BatchOutput(std::filesystem::path path, std::vector<BatchLine>& lines);

  void add(std::string_view result);

 private:
  OpenFile open_locked(const std::filesystem::path& path) const;
  void replace_with(std::string_view text);
  void write(std::FILE* file, std::string_view text) const;
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  OpenFile file_;
};

}  // namespace warploom
