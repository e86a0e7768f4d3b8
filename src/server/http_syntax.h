// HTTP/1.1 as bytes. Only this file's source includes Beast.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/route.h"

namespace warploom {

inline constexpr size_t kMaxHeaderBytes = size_t{64} << 10;

// What a request allows its answer.
struct Framing {
  bool keep_alive = false;
  bool chunks = false;
  bool head_only = false;
};

struct ParsedRequest {
  HttpRequest request;  // HEAD reads as GET.
  Framing framing;
  std::optional<HttpError> refusal;  // With one, `request` may be incomplete.
};

// The requests of one connection.
class RequestParser {
 public:
  explicit RequestParser(size_t max_body_bytes);
  ~RequestParser();
  RequestParser(const RequestParser&) = delete;
  RequestParser& operator=(const RequestParser&) = delete;

  void add(std::string_view bytes) { unparsed_ += bytes; }
  bool full() const { return unparsed_.size() >= 2 * kMaxHeaderBytes; }

  // The next request, if all of it has come or it is unreadable. Until then, the parser is not
  // full.
  std::optional<ParsedRequest> next();

  // True once for each request whose client waits for "100 Continue" before it sends the body.
  bool take_expectation() { return std::exchange(expects_continue_, false); }

 private:
  struct Message;

  size_t max_body_bytes_;
  std::string unparsed_;
  std::unique_ptr<Message> message_;
  bool expects_continue_ = false;
};

std::string_view reason_phrase(int status);

std::string lower_case(std::string_view ascii);

}  // namespace warploom
