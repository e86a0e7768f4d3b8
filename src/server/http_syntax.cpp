#include "server/http_syntax.h"

#include <boost/asio/buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/status.hpp>
#include <boost/beast/http/string_body.hpp>

namespace warploom {
namespace {

namespace http = boost::beast::http;
using boost::system::error_code;

std::string_view view(boost::beast::string_view text) { return {text.data(), text.size()}; }

HttpError unreadable(error_code error, size_t max_body_bytes) {
  if (error == http::error::body_limit) {
    return {413, "", "the body is longer than {} bytes; split the request", max_body_bytes};
  }
  if (error == http::error::header_limit) {
    return {431, "", "the headers are longer than {} KiB", kMaxHeaderBytes >> 10};
  }
  return {400, "", "the request is not valid HTTP/1.1: {}", error.message()};
}

ParsedRequest convert(http::request<http::string_body> message) {
  ParsedRequest parsed;
  parsed.framing = {.keep_alive = message.keep_alive(),
                    .chunks = message.version() >= 11,
                    .head_only = message.method() == http::verb::head};
  HttpRequest& request = parsed.request;
  request.method = parsed.framing.head_only ? "GET" : view(message.method_string());
  const std::string_view target = view(message.target());
  request.path = target.substr(0, target.find('?'));
  if (request.path.size() < target.size()) request.query = target.substr(request.path.size() + 1);
  for (const auto& field : message) {
    request.headers.emplace_back(lower_case(view(field.name_string())), view(field.value()));
  }
  request.body = std::move(message.body());
  return parsed;
}

}  // namespace

struct RequestParser::Message {
  http::request_parser<http::string_body> parser;
};

RequestParser::RequestParser(size_t max_body_bytes) : max_body_bytes_(max_body_bytes) {}

RequestParser::~RequestParser() = default;

std::optional<ParsedRequest> RequestParser::next() {
  if (!message_) {
    unparsed_.erase(0, unparsed_.find_first_not_of("\r\n"));  // Some clients end a body with these.
    if (unparsed_.empty()) return std::nullopt;
    message_ = std::make_unique<Message>();
    message_->parser.header_limit(kMaxHeaderBytes);
    message_->parser.body_limit(max_body_bytes_);
  }
  auto& parser = message_->parser;
  error_code error;
  size_t used = 0;
  std::optional<HttpError> refusal;
  while (!error && !parser.is_done() && used < unparsed_.size()) {
    const bool had_header = parser.is_header_done();
    try {
      used += parser.put(boost::asio::buffer(unparsed_) + used, error);
    } catch (const std::bad_alloc& shortage) {
      refusal = to_http_error(shortage);
      error = http::error::bad_alloc;
    }
    if (!had_header && parser.is_header_done()) {
      expects_continue_ = boost::beast::iequals(parser.get()[http::field::expect], "100-continue");
    }
  }
  unparsed_.erase(0, used);
  if (error == http::error::need_more && !full()) error = {};
  if (!error && !parser.is_done()) return std::nullopt;

  ParsedRequest parsed = convert(parser.release());
  message_.reset();
  expects_continue_ = false;
  if (error) {
    parsed.refusal = refusal.value_or(unreadable(error, max_body_bytes_));
    parsed.framing.keep_alive = false;
  }
  return parsed;
}

std::string_view reason_phrase(int status) {
  return view(http::obsolete_reason(http::int_to_status(status)));
}

std::string lower_case(std::string_view ascii) {
  std::string lower(ascii);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

}  // namespace warploom
