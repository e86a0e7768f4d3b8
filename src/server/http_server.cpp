// Sockets and threads. Only this file includes Asio's event loop.
#include "server/http_server.h"

#include <algorithm>
#include <array>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/thread_pool.hpp>
#include <chrono>
#include <csignal>
#include <mutex>
#include <unordered_set>

#include "base/log.h"
#include "base/os.h"
#include "server/router.h"

namespace warploom {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using Then = Channel::Then;

constexpr std::chrono::minutes kPatience{10};  // With a client that neither sends nor reads.
constexpr std::chrono::seconds kLastWords{1};  // After the grace time, for the errors to leave.
constexpr std::chrono::seconds kLetGo{5};      // After that, for the exchanges to be destroyed.
constexpr size_t kReadBytes = size_t{16} << 10;
constexpr size_t kKeptBufferBytes = size_t{16} << 10;

size_t text_threads() { return std::clamp(usable_cores() / 4, 2, 8); }

HttpError shutting_down() { return {503, "", "the server is shutting down"}; }

class Connection;

struct Shared {
  HttpOptions options;
  asio::io_context network{1};
  asio::thread_pool request_threads{text_threads()};
  asio::thread_pool reply_threads{text_threads()};
  asio::thread_pool admin_thread{1};
  asio::thread_pool log_thread{1};

  // The network thread's own.
  const Router* router = nullptr;
  bool stopping = false;
  std::unordered_set<std::shared_ptr<Connection>> connections;  // The open ones.
};

// One socket. Only `send` is called off the network thread. A read is pending even while a request
// is being answered: that is how a client is seen to leave.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Shared& shared, tcp::socket socket)
      : shared_(shared),
        socket_(std::move(socket)),
        timer_(shared.network),
        parser_(shared.options.max_body_bytes) {}

  void open() {
    shared_.connections.insert(shared_from_this());
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
    watch_clock();
    read();
  }

  void close() {
    if (std::exchange(state_, State::kClosed) == State::kClosed) return;
    error_code ignored;
    socket_.close(ignored);
    timer_.cancel();
    if (const auto exchange = exchange_.lock()) exchange->client_left();
    shared_.connections.erase(shared_from_this());
  }

  bool answering() const { return state_ == State::kAnswering; }

  void interrupt() {
    if (const auto exchange = exchange_.lock()) exchange->fail(shutting_down());
  }

  // What is sent before the network thread's next turn, or during a write, leaves in one piece, so
  // the cost of a token falls as the load rises.
  void send(std::string_view bytes, Then then) {
    const std::scoped_lock lock(mutex_);
    if (too_slow_) return;
    if (queued_.size() > kMaxUnreadBytes) {
      too_slow_ = true;
      return asio::post(shared_.network, [self = shared_from_this()] { self->close(); });
    }
    queued_ += bytes;
    then_ = then;
    if (std::exchange(writing_, true)) return;
    asio::post(shared_.network, [self = shared_from_this()] { self->write(); });
  }

 private:
  enum class State { kReading, kAnswering, kDiscarding, kClosed };

  void read() {
    if (state_ == State::kClosed || reading_) return;
    if (state_ != State::kDiscarding && parser_.full()) return;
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
      parser_.add({incoming_.data(), bytes});
      if (state_ == State::kReading) parse();
    }
    read();
  }

  void parse();

  void write() {
    if (state_ == State::kClosed) return;
    last_progress_ = Clock::now();
    if (written_ == outgoing_.size()) {
      if (outgoing_.capacity() > kKeptBufferBytes) std::string().swap(outgoing_);
      outgoing_.clear();
      written_ = 0;
      std::unique_lock lock(mutex_);
      outgoing_.swap(queued_);
      if (outgoing_.empty()) {
        writing_ = false;
        const Then then = std::exchange(then_, Then::kMore);
        lock.unlock();
        return flushed(then);
      }
    }
    socket_.async_write_some(asio::buffer(outgoing_) + written_,
                             [self = shared_from_this()](error_code error, size_t bytes) {
                               self->written_ += bytes;
                               error ? self->close() : self->write();
                             });
  }

  void flushed(Then then) {
    if (then == Then::kMore) return;
    if (then == Then::kNextRequest) {
      state_ = State::kReading;
      parse();
    } else {
      // To close with bytes unread would reset the connection, and the client would lose the
      // answer.
      state_ = State::kDiscarding;
      error_code ignored;
      socket_.shutdown(tcp::socket::shutdown_send, ignored);
    }
    read();
  }

  void watch_clock() {
    timer_.expires_at(last_progress_ + kPatience);
    timer_.async_wait([self = shared_from_this()](error_code) {
      const bool our_turn = self->answering() && self->outgoing_.empty();
      if (our_turn) self->last_progress_ = Clock::now();
      if (Clock::now() >= self->last_progress_ + kPatience) self->close();
      if (self->state_ != State::kClosed) self->watch_clock();
    });
  }

  Shared& shared_;
  tcp::socket socket_;
  asio::steady_timer timer_;
  Clock::time_point last_progress_ = Clock::now();
  State state_ = State::kReading;
  std::weak_ptr<HttpExchange> exchange_;  // Of the latest request.

  bool reading_ = false;
  std::array<char, kReadBytes> incoming_{};
  RequestParser parser_;

  std::string outgoing_;  // The socket has taken the first written_ bytes.
  size_t written_ = 0;

  std::mutex mutex_;  // For the rest.
  std::string queued_;
  Then then_ = Then::kMore;
  bool writing_ = false;
  bool too_slow_ = false;
};

// The network thread runs for as long as one exists.
class Link final : public Channel {
 public:
  Link(Shared& shared, std::shared_ptr<Connection> connection)
      : network_(shared.network.get_executor()),
        shared_(shared),
        strand_(shared.reply_threads.get_executor()),
        connection_(std::move(connection)) {}

  void send(std::string_view bytes, Then then) override { connection_->send(bytes, then); }

  void post(Threads threads, Exchange::Task task) override {
    switch (threads) {
      case Threads::kRequest:
        return asio::post(shared_.request_threads, std::move(task));
      case Threads::kReply:
        return asio::post(strand_, std::move(task));
      case Threads::kAdmin:
        return asio::post(shared_.admin_thread, std::move(task));
      case Threads::kLog:
        return asio::post(shared_.log_thread, std::move(task));
    }
  }

 private:
  asio::executor_work_guard<asio::io_context::executor_type> network_;
  Shared& shared_;
  asio::strand<asio::thread_pool::executor_type> strand_;
  std::shared_ptr<Connection> connection_;
};

void Connection::parse() {
  std::optional<ParsedRequest> parsed = parser_.next();
  if (parser_.take_expectation()) send("HTTP/1.1 100 Continue\r\n\r\n", Then::kMore);
  if (!parsed) return;
  if (shared_.stopping) {
    parsed->refusal = shutting_down();
    parsed->framing.keep_alive = false;
  }
  state_ = State::kAnswering;
  exchange_ = shared_.router->dispatch(std::move(*parsed),
                                       std::make_unique<Link>(shared_, shared_from_this()));
}

}  // namespace

class HttpServer::Listener {
 public:
  explicit Listener(const HttpOptions& options) : shared_{.options = options} {
    raise_open_file_limit();
    try {
      const auto found =
          tcp::resolver(shared_.network).resolve(options.host, std::to_string(options.port));
      // On Windows, to reuse an address is to share it with a server that still runs.
      acceptor_ = tcp::acceptor(shared_.network, found.begin()->endpoint(), !kWindows);
      endpoint_ = acceptor_.local_endpoint();
    } catch (const boost::system::system_error& error) {
      throw InputError("cannot listen on {} port {}: {}; choose another --host or --port",
                       options.host, options.port, error.code().message());
    }
  }

  const tcp::endpoint& endpoint() const { return endpoint_; }

  bool run(const Router& router, const std::function<void()>& on_ready) {
    shared_.router = &router;
    signals_.add(SIGINT);
    signals_.add(SIGTERM);
    await_signal();
    accept();
    on_ready();
    shared_.network.run();

    shared_.network.restart();
    shared_.network.run_for(kLetGo);
    if (!shared_.network.stopped()) return false;
    for (asio::thread_pool* pool : {&shared_.request_threads, &shared_.reply_threads,
                                    &shared_.admin_thread, &shared_.log_thread}) {
      pool->join();
    }
    return true;
  }

  void post_stop() {
    asio::post(shared_.network, [this] { stop(0); });
  }

 private:
  void accept() {
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      if (shared_.stopping) return;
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

  void await_signal() {
    signals_.async_wait([this](error_code error, int signal) {
      if (error || drained_) return;
      await_signal();
      stop(signal == SIGTERM && !shared_.stopping ? shared_.options.grace_seconds : 0);
    });
  }

  void stop(double grace_seconds) {
    const std::chrono::duration<double> grace(grace_seconds);
    deadline_ = std::min(deadline_, Clock::now() + std::chrono::ceil<Clock::duration>(grace));
    if (std::exchange(shared_.stopping, true)) return;
    acceptor_.close();
    log(LogLevel::kInfo, "stopping; running requests have {} s to finish", grace_seconds);
    drain();
  }

  void drain() {
    const auto now = Clock::now();
    const std::vector open(shared_.connections.begin(), shared_.connections.end());
    if (now >= deadline_ + kLastWords || std::ranges::none_of(open, &Connection::answering)) {
      for (const auto& connection : open) connection->close();
      drained_ = true;
      signals_.cancel();
      return shared_.network.stop();
    }
    if (now >= deadline_) {
      for (const auto& connection : open) connection->interrupt();
    }
    drain_timer_.expires_after(std::chrono::milliseconds(20));
    drain_timer_.async_wait([this](error_code) { drain(); });
  }

  Shared shared_;
  tcp::acceptor acceptor_{shared_.network};
  tcp::endpoint endpoint_;
  asio::signal_set signals_{shared_.network};
  asio::steady_timer pause_{shared_.network};
  asio::steady_timer drain_timer_{shared_.network};
  Clock::time_point deadline_ = Clock::time_point::max();
  bool drained_ = false;
};

HttpServer::HttpServer(const HttpOptions& options)
    : listener_(std::make_unique<Listener>(options)) {}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const {
  const tcp::endpoint& endpoint = listener_->endpoint();
  const std::string address = endpoint.address().to_string();
  return fmt::format("http://{}:{}", endpoint.address().is_v6() ? "[" + address + "]" : address,
                     endpoint.port());
}

bool HttpServer::is_local() const { return listener_->endpoint().address().is_loopback(); }

bool HttpServer::run(const Router& router, const std::function<void()>& on_ready) {
  return listener_->run(router, on_ready);
}

void HttpServer::stop() { listener_->post_stop(); }

}  // namespace warploom
