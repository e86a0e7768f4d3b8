#include "server/http_server.h"

#include <algorithm>
#include <atomic>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <chrono>
#include <csignal>
#include <optional>
#include <unordered_set>

#include "base/log.h"
#include "base/os.h"
#include "server/router.h"

namespace warploom {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using Task = Exchange::Task;

constexpr std::chrono::minutes kPatience{10};  // With a client that neither sends nor reads.
constexpr size_t kReadBytes = size_t{16} << 10;
constexpr size_t kMaxUnparsedBytes = 2 * kMaxHeaderBytes;

size_t text_threads() { return std::clamp(usable_cores() / 4, 2, 8); }

class Connection;

struct Shared {
  asio::io_context network{1};
  asio::thread_pool request_threads{text_threads()};
  asio::thread_pool reply_threads{text_threads()};
  std::vector<Route> routes;
  std::unordered_set<std::shared_ptr<Connection>> connections;  // The open ones.
};

// One socket, used on the network thread only. A read is pending even while a request is being
// answered: that is how a client is seen to leave.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Shared& shared, tcp::socket socket)
      : shared_(shared), socket_(std::move(socket)), timer_(shared.network) {}

  void open() {
    shared_.connections.insert(shared_from_this());
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
    watch_clock();
    await_request();
  }

  void close() {
    if (closed_.exchange(true)) return;
    error_code ignored;
    socket_.close(ignored);
    timer_.cancel();
    abandon();
    shared_.connections.erase(shared_from_this());
  }

  bool closed() const { return closed_; }  // Any thread may ask.

  // Whether the request with this number still waits for the end of its answer.
  bool answering(uint64_t number) const {
    return !closed_ && state_ == State::kAnswering && number == requests_;
  }

  void on_abandoned(Task task) { on_abandoned_ = std::move(task); }

  void respond(int status, std::string_view json) {
    send_head(status,
              fmt::format("Content-Type: application/json\r\nContent-Length: {}\r\n", json.size()));
    if (!head_only_) send(json);
    end_answer();
  }

  void begin_events() {
    streaming_ = true;
    keep_alive_ = keep_alive_ && chunked_;
    send_head(200, fmt::format("Content-Type: text/event-stream; charset=utf-8\r\n"
                               "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n{}",
                               chunked_ ? "Transfer-Encoding: chunked\r\n" : ""));
  }

  void send_event(std::string_view data) {
    if (queued_.size() > kMaxUnreadBytes) return close();
    const std::string event = fmt::format("data: {}\n\n", data);
    send(chunked_ ? fmt::format("{:x}\r\n{}\r\n", event.size(), event) : event);
  }

  void end_events() {
    if (chunked_) send("0\r\n\r\n");
    end_answer();
  }

  void fail(int status, std::string_view json) {
    abandon();
    if (!streaming_) return respond(status, json);
    send_event(json);
    end_events();
  }

 private:
  enum class State { kReading, kAnswering, kFlushing, kDiscarding };

  void await_request() {
    state_ = State::kReading;
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(kMaxBodyBytes);
    parse();
    read();
  }

  void read() {
    if (closed_ || reading_ || unparsed_.size() >= kMaxUnparsedBytes) return;
    reading_ = true;
    socket_.async_read_some(asio::buffer(incoming_),
                            [self = shared_from_this()](error_code error, size_t bytes) {
                              self->reading_ = false;
                              error ? self->close() : self->received(bytes);
                            });
  }

  void received(size_t bytes) {
    if (state_ != State::kDiscarding) {
      last_progress_ = Clock::now();
      unparsed_.commit(asio::buffer_copy(unparsed_.prepare(bytes), asio::buffer(incoming_, bytes)));
      parse();
    }
    read();
  }

  void parse() {
    while (state_ == State::kReading && unparsed_.size() > 0) {
      const bool had_header = parser_->is_header_done();
      error_code error;
      unparsed_.consume(parser_->put(unparsed_.data(), error));
      if (error == http::error::need_more && unparsed_.size() < kMaxUnparsedBytes) return;
      if (error || parser_->is_done()) return dispatch(error);
      if (!had_header &&
          boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
        send("HTTP/1.1 100 Continue\r\n\r\n");
      }
    }
  }

  void dispatch(error_code error);

  void send_head(int status, std::string_view fields) {
    send(fmt::format("HTTP/1.1 {} {}\r\n{}Connection: {}\r\n\r\n", status,
                     std::string(http::obsolete_reason(http::int_to_status(status))), fields,
                     keep_alive_ ? "keep-alive" : "close"));
  }

  // What is sent during one turn of the network thread, or during a write, leaves in one piece.
  void send(std::string_view bytes) {
    queued_ += bytes;
    if (std::exchange(writing_, true)) return;
    last_progress_ = Clock::now();
    asio::post(shared_.network, [self = shared_from_this()] { self->write(); });
  }

  void write() {
    if (closed_) return;
    if (written_ == outgoing_.size()) {
      std::exchange(queued_, {}).swap(outgoing_);
      written_ = 0;
    }
    if (outgoing_.empty()) {
      writing_ = false;
      if (state_ == State::kFlushing) flushed();
      return;
    }
    socket_.async_write_some(asio::buffer(outgoing_) + written_,
                             [self = shared_from_this()](error_code error, size_t bytes) {
                               if (error) return self->close();
                               self->last_progress_ = Clock::now();
                               self->written_ += bytes;
                               self->write();
                             });
  }

  void end_answer() {
    on_abandoned_ = nullptr;
    state_ = State::kFlushing;
    if (!writing_) flushed();
  }

  void flushed() {
    if (keep_alive_) return await_request();
    // To close with bytes unread would reset the connection, and the client would lose the answer.
    state_ = State::kDiscarding;
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);
    unparsed_.clear();
    read();
  }

  void abandon() {
    if (const Task task = std::exchange(on_abandoned_, nullptr)) task();
  }

  void watch_clock() {
    timer_.expires_at(last_progress_ + kPatience);
    timer_.async_wait([self = shared_from_this()](error_code) {
      if (self->state_ == State::kAnswering && !self->writing_) self->last_progress_ = Clock::now();
      if (Clock::now() >= self->last_progress_ + kPatience) self->close();
      if (!self->closed_) self->watch_clock();
    });
  }

  Shared& shared_;
  tcp::socket socket_;
  asio::steady_timer timer_;
  Clock::time_point last_progress_ = Clock::now();
  std::atomic<bool> closed_ = false;
  State state_ = State::kReading;

  bool reading_ = false;
  std::array<char, kReadBytes> incoming_{};
  boost::beast::flat_buffer unparsed_;
  std::optional<http::request_parser<http::string_body>> parser_;

  bool writing_ = false;
  std::string outgoing_;  // The socket has taken the first written_ bytes.
  size_t written_ = 0;
  std::string queued_;

  // Of the latest request.
  uint64_t requests_ = 0;
  bool keep_alive_ = false;
  bool chunked_ = false;  // The client understands chunks.
  bool head_only_ = false;
  bool streaming_ = false;
  Task on_abandoned_;
};

// Carries a route's calls over to the network thread, which runs for as long as one exists.
class OpenExchange final : public Exchange, public std::enable_shared_from_this<OpenExchange> {
 public:
  OpenExchange(Shared& shared, std::shared_ptr<Connection> connection, uint64_t number,
               ErrorShape error_shape, std::string body)
      : network_(shared.network.get_executor()),
        strand_(shared.reply_threads.get_executor()),
        connection_(std::move(connection)),
        number_(number),
        error_shape_(error_shape),
        body_(std::move(body)) {}

  std::string take_body() override { return std::move(body_); }

  void respond(std::string json) override {
    forward([json = std::move(json)](Connection& to) { to.respond(200, json); });
  }
  void begin_events() override { forward(&Connection::begin_events); }
  void send_event(std::string_view data) override {
    forward([data = std::string(data)](Connection& to) { to.send_event(data); });
  }
  void end_events() override { forward(&Connection::end_events); }

  void post(Task task) override {
    asio::post(strand_, [self = shared_from_this(), task = std::move(task)] { self->guard(task); });
  }

  void on_abandoned(Task task) override {
    Task notify = [weak = weak_from_this(), task = std::move(task)] {
      if (const auto self = weak.lock()) self->post(task);
    };
    asio::post(network_.get_executor(), [to = connection_, number = number_, notify] {
      to->answering(number) ? to->on_abandoned(notify) : notify();
    });
  }

  void guard(const Task& task) {
    try {
      task();
    } catch (const std::exception& thrown) {
      fail(to_http_error(thrown));
    }
  }

  void fail(const HttpError& error) {
    forward([status = error.status(), json = error_shape_(error)](Connection& to) {
      to.fail(status, json);
    });
  }

 private:
  void forward(std::function<void(Connection&)> call) {
    asio::post(network_.get_executor(),
               [to = connection_, number = number_, call = std::move(call)] {
                 if (to->answering(number)) call(*to);
               });
  }

  asio::executor_work_guard<asio::io_context::executor_type> network_;
  asio::strand<asio::thread_pool::executor_type> strand_;
  std::shared_ptr<Connection> connection_;
  uint64_t number_;
  ErrorShape error_shape_;
  std::string body_;
};

HttpError unreadable(error_code error) {
  if (error == http::error::body_limit) {
    return {413, "", "the body is longer than {} MiB; split the request", kMaxBodyBytes >> 20};
  }
  if (error == http::error::header_limit) {
    return {431, "", "the headers are longer than {} KiB", kMaxHeaderBytes >> 10};
  }
  return {400, "", "the request is not valid HTTP/1.1: {}", error.message()};
}

void Connection::dispatch(error_code error) {
  auto request = parser_->release();
  state_ = State::kAnswering;
  keep_alive_ = !error && request.keep_alive();
  chunked_ = request.version() >= 11;
  head_only_ = request.method() == http::verb::head;
  streaming_ = false;

  Route route = find_route(shared_.routes, std::string(request.method_string()),
                           std::string(request.target()));
  const auto exchange = std::make_shared<OpenExchange>(
      shared_, shared_from_this(), ++requests_, route.error_shape, std::move(request.body()));
  if (error) return exchange->fail(unreadable(error));
  Task task = [self = shared_from_this(), exchange, handle = std::move(route.handle)] {
    if (!self->closed()) exchange->guard([&] { handle(exchange); });
  };
  if (route.instant) return task();
  asio::post(shared_.request_threads, std::move(task));
}

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const std::string& host, uint16_t port) {
    try {
      const tcp::endpoint endpoint =
          *tcp::resolver(shared_.network).resolve(host, std::to_string(port)).begin();
      acceptor_ = tcp::acceptor(shared_.network, endpoint);
    } catch (const boost::system::system_error& error) {
      throw InputError("cannot listen on {} port {}: {}; choose another --host or --port", host,
                       port, error.code().message());
    }
  }

  std::string url() const {
    const tcp::endpoint endpoint = acceptor_.local_endpoint();
    const std::string address = endpoint.address().to_string();
    return fmt::format("http://{}:{}", endpoint.address().is_v6() ? "[" + address + "]" : address,
                       endpoint.port());
  }

  void run(std::vector<Route> routes, const std::function<void()>& on_ready) {
    shared_.routes = std::move(routes);
    signals_.add(SIGINT);
    signals_.add(SIGTERM);
    signals_.async_wait([this](error_code, int) {
      acceptor_.close();
      while (!shared_.connections.empty()) std::shared_ptr(*shared_.connections.begin())->close();
    });
    accept();
    on_ready();
    shared_.network.run();
    shared_.request_threads.join();
    shared_.reply_threads.join();
  }

 private:
  void accept() {
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      if (!acceptor_.is_open()) return;
      if (!error) {
        std::make_shared<Connection>(shared_, std::move(socket))->open();
        return accept();
      }
      // Usually no file descriptor is left, and to try again at once would spin.
      log(LogLevel::kWarning, "cannot accept a connection: {}", error.message());
      pause_.expires_after(std::chrono::milliseconds(250));
      pause_.async_wait([this](error_code) { accept(); });
    });
  }

  Shared shared_;
  tcp::acceptor acceptor_{shared_.network};
  asio::signal_set signals_{shared_.network};
  asio::steady_timer pause_{shared_.network};
};

HttpServer::HttpServer(const std::string& host, uint16_t port)
    : listener_(std::make_unique<Listener>(host, port)) {}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const { return listener_->url(); }

void HttpServer::run(std::vector<Route> routes, const std::function<void()>& on_ready) {
  listener_->run(std::move(routes), on_ready);
}

}  // namespace warploom
