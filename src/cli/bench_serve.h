#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace warploom {

struct ServeBenchOptions {
  std::string url;
  std::string model;  // Empty for the first that the server lists.
  std::string api_key;
  int input_tokens = 0;
  int output_tokens = 0;
  int requests = 0;
  int concurrency = 256;
  int timeout_seconds = 600;
  std::optional<uint32_t> seed;
  bool json = false;
};

// Loads an OpenAI-compatible server and prints the figures. Then throws, if any request failed.
void bench_serve(const ServeBenchOptions& options);

}  // namespace warploom
