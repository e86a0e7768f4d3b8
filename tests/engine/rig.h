// What the engine's tests share: models of random weights, devices, and a client that waits.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <condition_variable>
#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "scheduler/reply.h"

namespace warploom {

inline constexpr std::chrono::seconds kDeadline(120);  // Of every wait.

// Of a model of two layers.
struct Shape {
  int hidden = 128;
  int intermediate = 256;
  int query_heads = 4;
  int kv_heads = 2;
  int head_dim = 64;
  int vocabulary = 512;
  int max_positions = 4096;
  int window = 0;
  bool float8_blocks = false;  // As if stored so.
  int experts = 0;             // Of which a token takes two.
};

// A temporary folder with a config.json.
class ModelFolder {
 public:
  explicit ModelFolder(const Shape& shape);
  ~ModelFolder();
  ModelFolder(const ModelFolder&) = delete;
  ModelFolder& operator=(const ModelFolder&) = delete;

  // With a small cache.
  EngineOptions options(Device device) const;

 private:
  std::filesystem::path path_;
};

// With a thread for each rank, and all on the first GPU.
void spread(EngineOptions& options, const Parallelism& parallelism);

// For SetUp.
void skip_unless_present(Device device);

std::vector<TokenId> random_tokens(int length, uint64_t seed, int vocabulary);

// Replies in the order in which their sinks were made.
class Replies {
 public:
  EventSink sink();  // It may outlive this object.

  std::vector<Reply> wait_for_all() const;  // Throws at a deadline.

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<Reply> replies;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

std::vector<Reply> run_together(Engine& engine, const std::vector<Request>& requests);
Reply run_alone(Engine& engine, const Request& request);

}  // namespace warploom
