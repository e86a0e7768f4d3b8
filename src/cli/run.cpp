#include "cli/run.h"

#include <CLI/CLI.hpp>
#include <cstdio>
#include <limits>
#include <memory>

#include "base/error.h"
#include "base/process.h"
#include "cli/terminal_reply.h"
#include "engine/validation.h"

namespace warploom {
namespace {

constexpr int kInterruptedStatus = 130;  // What shells report after Ctrl-C.

struct RunArguments {
  ModelArguments model;
  std::optional<std::string> prompt;
  std::optional<int> max_tokens;
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<uint64_t> seed;
};

class Conversation {
 public:
  explicit Conversation(const RunArguments& arguments)
      : arguments_(arguments), model_(resolve(arguments.model)) {
    // A bad flag ends the program now, before the user has typed anything.
    Request trial = new_request();
    trial.prompt = {0};
    validate(trial, model_.info().model.vocabulary, model_.info().max_model_len);
  }

  // Prints the reply, and says whether it ran to its end. A turn that throws is not remembered.
  bool take_turn(const std::string& text) {
    Request request = new_request();
    if (!model_.can_chat()) {
      request.prompt = model_.encode(text, SpecialTokens::kWith);
      return !print_reply(model_, request, {.continues_prompt = true}).interrupted;
    }
    Chat chat = chat_;
    chat.messages.push_back({.content = text});
    const ReplySyntax syntax = model_.prepare_chat(chat, request);
    const PrintedReply reply = print_reply(model_, request, {.syntax = syntax});
    chat.messages.push_back(
        {.role = ChatRole::kAssistant, .content = reply.text, .reasoning = reply.reasoning});
    chat_ = std::move(chat);
    return !reply.interrupted;
  }

 private:
  Request new_request() const {
    Request request = model_.new_request();
    SamplingParams& sampling = request.sampling;
    request.max_tokens = arguments_.max_tokens;
    sampling.temperature = arguments_.temperature.value_or(sampling.temperature);
    sampling.top_k = arguments_.top_k.value_or(sampling.top_k);
    sampling.top_p = arguments_.top_p.value_or(sampling.top_p);
    sampling.seed = arguments_.seed.value_or(sampling.seed);
    return request;
  }

  const RunArguments& arguments_;
  TextEngine model_;
  Chat chat_;
};

// A turn for each line of input. One that is refused loses nothing of the chat, but fails the run.
int chat(Conversation& conversation) {
  int status = 0;
  fmt::print(stderr, "Type a message. Ctrl-C stops a reply, and Ctrl-D leaves.\n> ");
  for (; std::optional<std::string> input = read_input_line(); fmt::print(stderr, "> ")) {
    std::string& line = *input;
    if (line.ends_with('\r')) line.pop_back();
    if (line.empty()) continue;
    try {
      conversation.take_turn(line);
    } catch (const InputError& error) {
      fmt::print(stderr, "error: {}\n", error.what());
      status = 1;
    }
  }
  fmt::print(stderr, "\n");
  return status;
}

int run(const RunArguments& arguments) {
  Conversation conversation(arguments);
  if (!arguments.prompt) return chat(conversation);
  return conversation.take_turn(*arguments.prompt) ? 0 : kInterruptedStatus;
}

}  // namespace

void add_run_command(CLI::App& app) {
  const auto arguments = std::make_shared<RunArguments>();
  CLI::App& command = *app.add_subcommand("run", "Answer a prompt, or chat");
  add_model_arguments(command, arguments->model);
  command.add_option_function<std::string>(
      "PROMPT", [arguments](const std::string& text) { arguments->prompt = text; },
      "Without one, each line of input is a turn of a chat");
  command.add_option("--max-tokens", arguments->max_tokens, "Most tokens in a reply")
      ->check(CLI::Range(1, std::numeric_limits<int>::max()).description(""));
  command.add_option("--temperature", arguments->temperature, "0 always takes the likeliest token");
  command.add_option("--top-k", arguments->top_k, "Sample among this many tokens; 0 is all");
  command.add_option("--top-p", arguments->top_p, "Sample within this share of the probability");
  command.add_option("--seed", arguments->seed, "The same seed gives the same reply");
  command.callback([arguments] {
    if (ran_as_follower(arguments->model)) return;
    if (const int status = run(*arguments); status != 0) throw CLI::RuntimeError(status);
  });
}

}  // namespace warploom
