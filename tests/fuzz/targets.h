// Each target takes any bytes. It returns if they are served or refused as bad input, and throws
// if a promise is broken. `cases` has a folder of inputs for each.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

namespace warploom::fuzz {

using Target = void (*)(std::string_view input);

void config(std::string_view input);
void reply(std::string_view input);
void request(std::string_view input);
void safetensors(std::string_view input);
void transfer(std::string_view input);

const std::map<std::string, Target>& targets();

std::filesystem::path tests_folder();
// Into a folder that lasts as long as the process. Returns the file's path.
std::filesystem::path write_scratch(const std::string& name, std::string_view bytes);

}  // namespace warploom::fuzz
