#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace warploom {

// Many plain HTTP requests to one server at once, each on its own connection, all on the thread
// that calls run().
class HttpClient {
 public:
  struct Call {
    std::string path;
    std::string json;  // The body of a POST. Empty for a GET.
    // Takes the body of an answer with status 200, in pieces as they arrive.
    std::function<void(std::string_view piece)> on_body;
    // Called once, last. `failure` is empty if such an answer arrived whole.
    std::function<void(const std::string& failure)> on_end;
  };

  // `url` is http://HOST[:PORT][/PREFIX]. `timeout` bounds each call from its start to its end.
  HttpClient(const std::string& url, const std::string& api_key, std::chrono::seconds timeout);
  ~HttpClient();

  // May be called from a callback.
  void start(Call call);
  // Returns when every call has ended.
  void run();

 private:
  struct Shared;
  class Exchange;

  std::unique_ptr<Shared> shared_;
};

}  // namespace warploom
