// Continues a prompt greedily. Prints the reply, and then its token ids.
#include <iostream>
#include <utility>
#include <warploom/warploom.hpp>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: " << argv[0] << " MODEL PROMPT\n";
    return 2;
  }
  try {
    warploom::Executor executor(argv[1]);
    const warploom::Event reply =
        executor.generate({.prompt = argv[2], .max_tokens = 16, .temperature = 0});
    std::cout << reply.text();
    const char* separator = "\n";
    for (const int32_t token : reply.tokens()) std::cout << std::exchange(separator, " ") << token;
    std::cout << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
