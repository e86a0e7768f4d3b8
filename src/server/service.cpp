#include "server/service.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <mutex>

#include "base/log.h"
#include "server/metrics.h"

namespace warploom {
namespace {

using Clock = std::chrono::steady_clock;

// What all calls write to.
struct Books {
  std::mutex mutex;
  int64_t unfinished = 0;  // Replies.
  Metrics metrics;
};

void check_room_for(const ServiceOptions& options, const ServedModel& model, int64_t unfinished) {
  const int64_t queued = unfinished - model.text.info().max_num_seqs;
  if ((options.max_queued_requests && queued >= *options.max_queued_requests) ||
      (options.max_concurrent_requests && unfinished >= *options.max_concurrent_requests)) {
    throw HttpError(429, "",
                    "the server is overloaded, with {} unfinished requests; try again soon",
                    unfinished);
  }
}

// One Generation from its admission on. The last of its replies' tasks and sinks destroys it.
class Call {
 public:
  // Throws the 429.
  Call(const ServiceOptions& options, Books& books, std::shared_ptr<Exchange> exchange,
       Generation& generation)
      : model_(generation.model),
        books_(books),
        exchange_(std::move(exchange)),
        on_piece_(std::move(generation.on_piece)) {
    const double now = since_arrival(Clock::now());
    for (const Request& request : generation.requests) {
      const int64_t length = std::ssize(request.prompt);
      const int64_t room = model_->text.info().max_model_len - length;
      records_.insert(records_.end(), generation.options.samples,
                      {.prompt_tokens = length,
                       .max_tokens = request.max_tokens ? *request.max_tokens : room,
                       .submitted = now});
    }
    const std::scoped_lock lock(books_.mutex);
    check_room_for(options, *model_, books_.unfinished);
    unfinished_ = std::ssize(records_);
    books_.unfinished += unfinished_;
  }

  ~Call() {
    if (finish_) write_log_pairs();
    const std::scoped_lock lock(books_.mutex);
    books_.unfinished -= unfinished_;
  }

  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // The books come first, so that a client that has its answer finds room, and the metrics whole.
  void receive(const Replies& replies, size_t index, ReplyPiece piece) {
    ReplyRecord& record = records_[index];
    const double now = since_arrival(Clock::now());
    if (piece.scheduled) record.scheduled = since_arrival(*piece.scheduled);
    {
      const std::scoped_lock lock(books_.mutex);
      if (const int64_t tokens = std::ssize(piece.generated); tokens > 0) {
        books_.metrics.add_tokens(record, tokens, now);
        if (!record.first_token) record.first_token = now;
        record.latest_token = now;
        record.generated_tokens += tokens;
      }
      if (piece.finish) {
        books_.metrics.add_reply(record, *piece.finish, now);
        --books_.unfinished;
        --unfinished_;
      }
    }
    if (replies.finished()) {
      finish_ = piece.finish;
      usage_ = replies.usage();
    }
    on_piece_(replies, index, std::move(piece));
  }

 private:
  double since_arrival(Clock::time_point time) const {
    return std::chrono::duration<double>(time - exchange_->request().arrival).count();
  }

  void write_log_pairs() const {
    std::string pairs =
        fmt::format("replies={} prompt_tokens={} cached_tokens={} generated_tokens={} finish={}",
                    records_.size(), usage_.prompt_tokens, usage_.cached_tokens,
                    usage_.generated_tokens, name_of(*finish_));
    const ReplyRecord& first = records_.front();
    if (first.scheduled) {
      pairs += fmt::format(" queue_ms={:.1f}", (*first.scheduled - first.submitted) * 1e3);
    }
    if (first.first_token) pairs += fmt::format(" first_token_ms={:.1f}", *first.first_token * 1e3);
    exchange_->add_to_log(pairs);
  }

  std::shared_ptr<ServedModel> model_;  // First, so that it is let go last.
  Books& books_;
  std::shared_ptr<Exchange> exchange_;
  Replies::Listener on_piece_;
  std::vector<ReplyRecord> records_;
  int64_t unfinished_ = 0;
  std::optional<FinishReason> finish_;  // Of the last reply to end.
  Usage usage_;
};

void apply_policy(const ServiceOptions& options, const ServedModel& model, const HttpRequest& http,
                  Request& request) {
  const int64_t length = std::ssize(request.prompt);
  if (options.max_input_tokens && length > *options.max_input_tokens) {
    throw FieldError("prompt", "prompt has {} tokens, but --max-input-tokens is {}; shorten it",
                     length, *options.max_input_tokens);
  }
  // Nitro's clients ask for the whole context, whatever the prompt takes of it.
  if (model.source.from_nitro && request.max_tokens > model.text.info().max_model_len - length) {
    request.max_tokens.reset();
  }
  // With keys, every request has one, so no salt can pass for that of another key.
  if (http.api_key) request.cache_salt = fmt::format("{}:{}", *http.api_key, request.cache_salt);
}

void submit(const ServiceOptions& options, Books& books, const std::shared_ptr<Exchange>& exchange,
            Generation& generation) {
  std::weak_ptr<Replies> replies;
  try {
    for (Request& request : generation.requests) {
      apply_policy(options, *generation.model, exchange->request(), request);
      if (!generation.giver) continue;
      request.borrower = generation.model->transfer->borrower_for(request, *generation.giver);
    }
    replies = Replies::start(
        generation.model->text, generation.requests, generation.options,
        [exchange](Exchange::Task task) { exchange->post(std::move(task)); },
        [call = std::make_shared<Call>(options, books, exchange, generation)](
            const Replies& all, size_t index, ReplyPiece piece) {
          call->receive(all, index, std::move(piece));
        });
  } catch (const FieldError& error) {
    generation.rethrow_renamed(error);
  }
  exchange->on_abandoned([replies] {
    if (const auto running = replies.lock()) running->cancel();
  });
  if (generation.on_start) generation.on_start();
}

}  // namespace

// Calls share `lease`, which does not own the model: the last of them may end on the engine's own
// thread, which cannot destroy the engine.
struct Service::State {
  void open(ModelSource source) {
    owned = std::make_unique<ServedModel>(std::move(source));
    const auto returned = std::make_shared<std::promise<void>>();
    lease_returned = returned->get_future();
    const std::scoped_lock lock(mutex, books.mutex);
    books.metrics = Metrics();
    lease = {owned.get(), [returned](ServedModel*) { returned->set_value(); }};
  }

  bool close() {
    if (!owned) return false;
    {
      const std::scoped_lock lock(mutex);
      lease.reset();
    }
    lease_returned.wait();
    owned.reset();
    return true;
  }

  ServiceOptions options;
  Books books;

  std::mutex mutex;  // For `lease`.
  std::shared_ptr<ServedModel> lease;

  std::mutex switching;  // For the rest. It is held throughout a load.
  std::unique_ptr<ServedModel> owned;
  std::future<void> lease_returned;
};

Service::Service(const ServiceOptions& options) : state_(std::make_unique<State>()) {
  state_->options = options;
}

Service::~Service() { state_->close(); }

const ServiceOptions& Service::options() const { return state_->options; }

std::shared_ptr<ServedModel> Service::find_model() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->lease;
}

std::shared_ptr<ServedModel> Service::model() const {
  auto model = find_model();
  if (!model) {
    throw HttpError(503, "", "no model is loaded; see POST /inferences/tensorrtllm/loadmodel");
  }
  if (const auto failure = model->text.engine().failure()) {
    throw HttpError(503, "", "the engine has stopped: {}; restart the server", *failure);
  }
  return model;
}

void Service::start(const std::shared_ptr<Exchange>& exchange, Generation generation) {
  exchange->post(
      [state = state_.get(), exchange, held = std::make_shared<Generation>(std::move(generation))] {
        submit(state->options, state->books, exchange, *held);
      });
}

// The old model goes first, as two may not fit the device.
void Service::load(ModelSource source) {
  const std::scoped_lock lock(state_->switching);
  std::optional<ModelSource> old;  // As it has become, to fall back on.
  if (const std::shared_ptr<ServedModel> model = find_model()) {
    old = model->source;
    old->engine.lora_modules = model->text.engine().adapters();
    old->update = model->text.engine().last_update();
  }
  state_->close();
  try {
    state_->open(std::move(source));
  } catch (const std::exception&) {
    try {
      if (old) state_->open(std::move(*old));
    } catch (const std::exception& error) {
      log(LogLevel::kError, "the previous model no longer loads either: {}", error.what());
    }
    throw;
  }
}

bool Service::unload() {
  const std::scoped_lock lock(state_->switching);
  return state_->close();
}

void Service::check_room() const {
  const auto current = find_model();
  const std::scoped_lock lock(state_->books.mutex);
  if (current) check_room_for(state_->options, *current, state_->books.unfinished);
}

void Service::check_health() const {
  const std::shared_ptr<ServedModel> served = model();
  const Engine& engine = served->text.engine();
  if (const auto damage = engine.damage()) throw HttpError(503, "", "{}", *damage);
  const std::chrono::duration<double> stalled = engine.stalled_for();
  if (stalled.count() > state_->options.stall_seconds) {
    throw HttpError(503, "", "the engine has work, but has finished no step for {:.1f} s",
                    stalled.count());
  }
}

void Service::count_call(int status) {
  const std::scoped_lock lock(state_->books.mutex);
  state_->books.metrics.add_call(status);
}

std::string Service::metrics() const {
  const auto current = find_model();
  if (!current) return {};
  std::unique_lock lock(state_->books.mutex);
  const Metrics copy = state_->books.metrics;
  lock.unlock();
  return copy.text(current->source.name, current->text.engine().stats(),
                   current->transfer ? current->transfer->stats() : TransferStats{});
}

}  // namespace warploom
