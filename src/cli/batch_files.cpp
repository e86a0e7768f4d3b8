#include "cli/batch_files.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "base/random_id.h"
#include "server/http_server.h"
#include "server/json.h"

namespace warploom {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || fs::is_directory(path)) {
    throw InputError("cannot read {}: {}", path.string(), std::strerror(file ? EISDIR : errno));
  }
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

// Calls `visit` with the number and the text of each line that is not blank.
void for_each_line(std::string_view text, const auto& visit) {
  for (size_t number = 1; !text.empty(); ++number) {
    std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    if (text.starts_with('\r')) text.remove_prefix(1);
    if (text.starts_with('\n')) text.remove_prefix(1);
    if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    if (line.find_first_not_of(" \t") != std::string_view::npos) visit(number, line);
  }
}

// FNV-1a, which unlike std::hash is the same in every build.
std::string result_id(std::string_view model, const BatchLine& line, std::string_view problem) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const std::string_view part : std::initializer_list<std::string_view>{
           model, line.custom_id, line.url, line.body, problem}) {
    for (const char byte : part) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
    hash *= 0x100000001b3;
  }
  return fmt::format("batch_req_{:016x}", hash);
}

void read_request(std::string_view text, BatchLine& line) {
  if (text.size() > kMaxBodyBytes) throw InputError("it has more than {} bytes", kMaxBodyBytes);
  const Body json = parse_body(text);
  const Field request(*json);
  const Field id = request["custom_id"];
  if (!id.is_string() && !(id && id.json().is_number_integer())) id.refuse("a string");
  line.custom_id = to_text(id.json());
  if (const Field method = request["method"];
      method && method.string() != "POST" && method.string() != "post") {
    method.refuse("POST");
  }
  line.url = request["url"].string();
  if (request["body"].keys().empty()) request["body"].refuse("an object with the request's fields");
  Json& body = (*json)["body"];
  body.erase("stream");
  body.erase("stream_options");
  line.body = to_text(body);
}

std::string result_start(const BatchLine& line) { return fmt::format(R"({{"id":"{}",)", line.id); }

std::string result(const BatchLine& line, int status, std::string_view body, const Json& error) {
  const std::string response =
      body.empty() ? "null"
                   : fmt::format(R"({{"status_code":{},"request_id":"{}","body":{}}})", status,
                                 line.id, body);
  return fmt::format(R"({}"custom_id":{},"response":{},"error":{}}})", result_start(line),
                     line.custom_id, response, to_text(error));
}

// The answers in an earlier run's `text`. Their requests leave `lines`.
std::string take_answers(std::string_view text, const fs::path& path,
                         std::vector<BatchLine>& lines) {
  const auto refuse = [&](size_t number) {
    throw InputError(
        "{} is not an earlier output of this input and model (see its line {}); choose another "
        "output, or delete it",
        path.string(), number);
  };
  std::unordered_set<std::string_view> ids;
  std::unordered_set<std::string_view> custom_ids;
  for (const BatchLine& line : lines) {
    ids.insert(line.id);
    if (line.custom_id != "null") custom_ids.insert(line.custom_id);
  }

  std::string answers;
  std::unordered_set<std::string> answered;
  bool related = false;  // A failure's line may have been corrected, but not all is strange.
  size_t last_number = 0;
  for_each_line(text, [&](size_t number, std::string_view row) {
    last_number = number;
    const auto json = nlohmann::json::parse(row, nullptr, /*allow_exceptions=*/false);
    if (json.is_discarded() && row.end() == text.end()) {
      const auto begins_alike = [row](const BatchLine& line) {
        const std::string start = result_start(line);
        return row.starts_with(start) || start.starts_with(row);
      };
      if (!std::ranges::any_of(lines, begins_alike)) refuse(number);
      related = true;
      return;
    }
    if (!json.contains("id") || !json["id"].is_string() || !json.contains("error") ||
        !json.contains("custom_id")) {
      refuse(number);
    }
    const auto& id = json["id"].get_ref<const std::string&>();
    if (json["error"].is_null()) {
      if (!ids.contains(id)) refuse(number);
      answered.insert(id);
      answers.append(row).append(1, '\n');
    } else if (!id.starts_with("batch_req_") || !json["error"].contains("line")) {
      refuse(number);
    }
    related = related || ids.contains(id) || custom_ids.contains(json["custom_id"].dump());
  });
  if (last_number > 0 && !related) refuse(last_number);
  std::erase_if(lines, [&](const BatchLine& line) { return answered.contains(line.id); });
  return answers;
}

}  // namespace

std::vector<BatchLine> read_batch(const fs::path& path, std::string_view model) {
  const std::string text = read_file(path);
  if (std::string_view(text).substr(0, 4).find('\0') != std::string_view::npos) {
    throw InputError("{} is not UTF-8 text; save it as UTF-8", path.string());
  }
  std::vector<BatchLine> lines;
  std::unordered_map<std::string, size_t> first_use;
  for_each_line(text, [&](size_t number, std::string_view row) {
    if (lines.empty() && row.starts_with('[')) {
      throw InputError("{} is a JSON list; put one request on each line, as `jq -c '.[]'` does",
                       path.string());
    }
    BatchLine& line = lines.emplace_back(BatchLine{.number = number});
    try {
      read_request(row, line);
      const auto [first, fresh] = first_use.emplace(line.custom_id, number);
      if (!fresh) throw InputError("its custom_id is that of line {}; rename one", first->second);
    } catch (const InputError& error) {
      line.problem = error.what();
    }
    line.id = result_id(model, line, line.problem.empty() ? "" : fmt::format("{}{}", number, row));
  });
  if (lines.empty()) throw InputError("{} has no requests", path.string());
  return lines;
}

std::string batch_result(const BatchLine& line, std::string_view body) {
  return result(line, 200, body, Json());
}

std::string batch_failure(const BatchLine& line, int status, std::string_view body,
                          std::string_view message) {
  return result(line, status, body,
                {{"code", "invalid_request"},
                 {"message", fmt::format("line {}: {}", line.number, message)},
                 {"line", line.number}});
}

BatchOutput::BatchOutput(fs::path path, std::vector<BatchLine>& lines)
    : path_(std::move(path)), file_(open_locked(path_)) {
  if (!fs::is_regular_file(path_)) return;
  const std::string earlier = read_file(path_);
  const std::string answers = take_answers(earlier, path_, lines);
  if (answers != earlier) replace_with(answers);
}

void BatchOutput::add(std::string_view result) { write(file_.get(), fmt::format("{}\n", result)); }

OpenFile BatchOutput::open_locked(const fs::path& path) const {
  OpenFile file = open_to_append(path);
  if (!file) fail();
  if (fs::is_regular_file(path) && !lock_file(file.get(), /*wait=*/false)) {
    throw InputError("another run is writing {}; wait for it", path_.string());
  }
  return file;
}

// By a rename, so that at every moment the file has all its answers.
void BatchOutput::replace_with(std::string_view text) {
  const fs::path target = fs::canonical(path_);
  const fs::path temporary = target.string() + random_id(".");
  try {
    OpenFile file = open_locked(temporary);
    fs::permissions(temporary, fs::status(target).permissions());
    write(file.get(), text);
    if (!sync_file(file.get())) fail();
    if (kWindows) {  // It renames no file that is open.
      file.reset();
      file_.reset();
    }
    fs::rename(temporary, target);
    file_ = file ? std::move(file) : open_locked(target);
  } catch (...) {
    fs::remove(temporary);
    throw;
  }
}

void BatchOutput::write(std::FILE* file, std::string_view text) const {
  if (std::fwrite(text.data(), 1, text.size(), file) != text.size() || std::fflush(file) != 0) {
    fail();
  }
}

void BatchOutput::fail() const {
  throw InputError("cannot write {}: {}", path_.string(), std::strerror(errno));
}

}  // namespace warploom
