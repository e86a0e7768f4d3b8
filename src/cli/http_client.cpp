#include "cli/http_client.h"

#include <algorithm>
#include <boost/asio/connect.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <utility>

#include "base/error.h"
#include "base/excerpt.h"
#include "transfer/address.h"

namespace warploom {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

constexpr size_t kReadBytes = 16 << 10;
constexpr uint64_t kMaxBodyBytes = 1 << 30;

bool is_space_or_control(unsigned char c) { return c <= ' ' || c == 0x7f; }

struct Url {
  std::string authority;
  std::string host;
  std::string port;
  std::string prefix;
};

Url parse_url(std::string_view text) {
  constexpr std::string_view kScheme = "http://";
  if (text.starts_with("https://")) {
    throw InputError("https is not supported; give the server's http:// address");
  }
  const auto malformed = [text] {
    return InputError("the URL '{}' is not of the form http://HOST[:PORT][/PATH]", excerpt(text));
  };
  if (!text.starts_with(kScheme) || text.find_first_of("@?#") != text.npos ||
      std::ranges::any_of(text, is_space_or_control)) {
    throw malformed();
  }
  text.remove_prefix(kScheme.size());
  Url url;
  url.authority = text.substr(0, text.find('/'));
  url.prefix = text.substr(url.authority.size());
  while (url.prefix.ends_with('/')) url.prefix.pop_back();
  const bool has_port = url.authority.find(':') != text.npos && !url.authority.ends_with(']');
  const auto place = HostAndPort::parse(has_port ? url.authority : url.authority + ":80");
  if (!place) throw malformed();
  url.host = place->host;
  url.port = std::to_string(place->port);
  return url;
}

}  // namespace

struct HttpClient::Shared {
  asio::io_context io{1};
  Url url;
  tcp::resolver::results_type endpoints;
  std::string headers;
  std::chrono::seconds timeout{};
};

// One call. Its pending operations own it.
class HttpClient::Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(Shared& shared, Call call)
      : shared_(shared), call_(std::move(call)), socket_(shared.io), deadline_(shared.io) {
    parser_.eager(true);
    parser_.body_limit(kMaxBodyBytes);
    const bool post = !call_.json.empty();
    request_ = fmt::format("{} {}{} HTTP/1.1\r\n{}", post ? "POST" : "GET", shared.url.prefix,
                           call_.path, shared.headers);
    if (post) {
      request_ += fmt::format("Content-Type: application/json\r\nContent-Length: {}\r\n",
                              call_.json.size());
    }
    request_ += "\r\n" + std::exchange(call_.json, {});
  }

  void start() {
    deadline_.expires_after(shared_.timeout);
    deadline_.async_wait([self = shared_from_this()](error_code cancelled) {
      if (cancelled) return;
      self->end(fmt::format("no complete answer within {} s; raise --timeout",
                            self->shared_.timeout.count()));
    });
    asio::async_connect(socket_, shared_.endpoints,
                        [self = shared_from_this()](error_code error, const tcp::endpoint&) {
                          self->on_connect(error);
                        });
  }

 private:
  void on_connect(error_code error) {
    if (error == asio::error::operation_aborted) {  // Asio's word for a socket that did not open.
      return end("cannot open another socket; lower --concurrency or raise ulimit -n");
    }
    if (error) {
      return end(fmt::format("cannot connect to {}: {}", shared_.url.authority, error.message()));
    }
    socket_.set_option(tcp::no_delay(true), error);
    // A server may refuse before it has read everything, so a failed write is left to the read.
    asio::async_write(socket_, asio::buffer(request_),
                      [self = shared_from_this()](error_code, size_t) { self->read(); });
  }

  void read() {
    socket_.async_read_some(buffer_.prepare(kReadBytes),
                            [self = shared_from_this()](error_code error, size_t bytes) {
                              self->on_read(error, bytes);
                            });
  }

  void on_read(error_code broken, size_t bytes) {
    if (ended_) return;
    buffer_.commit(bytes);
    error_code invalid;
    while (!invalid && buffer_.size() > 0 && !parser_.is_done()) {
      buffer_.consume(parser_.put(buffer_.data(), invalid));
    }
    if (invalid == http::error::need_more) invalid = {};
    const bool has_header = parser_.is_header_done();
    const bool done =
        parser_.is_done() || (broken == asio::error::eof && has_header && parser_.need_eof());

    std::string& body = parser_.get().body();
    if (const unsigned status = parser_.get().result_int(); has_header && status != 200) {
      if (!done && !broken && !invalid && body.size() <= kExcerptBytes) return read();
      return end(fmt::format("HTTP {} from {}{}: {}", status, shared_.url.prefix, call_.path,
                             excerpt(body)));
    }
    if (!body.empty()) call_.on_body(body);
    body.clear();
    if (done) return end("");
    if (invalid) return end("the answer is not valid HTTP: " + invalid.message());
    if (!broken) return read();
    end(fmt::format("the connection was cut {} the answer: {}", has_header ? "during" : "before",
                    broken.message()));
  }

  void end(const std::string& failure) {
    if (std::exchange(ended_, true)) return;
    deadline_.cancel();
    error_code ignored;
    socket_.close(ignored);
    call_.on_end(failure);
  }

  Shared& shared_;
  Call call_;
  tcp::socket socket_;
  asio::steady_timer deadline_;
  std::string request_;
  boost::beast::flat_buffer buffer_;
  http::response_parser<http::string_body> parser_;
  bool ended_ = false;
};

HttpClient::HttpClient(const std::string& url, const std::string& api_key,
                       std::chrono::seconds timeout)
    : shared_(std::make_unique<Shared>()) {
  if (std::ranges::any_of(api_key, is_space_or_control)) {
    throw InputError("--api-key holds white space or a control character");
  }
  Shared& shared = *shared_;
  shared.url = parse_url(url);
  shared.timeout = timeout;
  shared.headers = fmt::format("Host: {}\r\nConnection: close\r\n", shared.url.authority);
  if (!api_key.empty()) shared.headers += fmt::format("Authorization: Bearer {}\r\n", api_key);
  error_code error;
  shared.endpoints = tcp::resolver(shared.io).resolve(shared.url.host, shared.url.port,
                                                      tcp::resolver::numeric_service, error);
  if (error) throw InputError("cannot find the host {}: {}", shared.url.host, error.message());
}

HttpClient::~HttpClient() = default;

void HttpClient::start(Call call) {
  std::make_shared<Exchange>(*shared_, std::move(call))->start();
}

void HttpClient::run() {
  shared_->io.restart();
  shared_->io.run();
}

}  // namespace warploom
