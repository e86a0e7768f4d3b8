#include "checkpoint/model_file.h"

#include <locale>
#include <set>

#include "base/error.h"

namespace warploom {
namespace {

namespace fs = std::filesystem;

std::string_view text_of(const MappedFile& file) {
  return {reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()};
}

// `input` starts with its byte-order mark.
std::string from_utf16(std::string_view input, const fs::path& path) {
  const size_t high = input.starts_with('\xFE') ? 0 : 1;
  const auto byte = [&](size_t index) { return static_cast<unsigned char>(input[index]); };
  std::u16string units(input.size() / 2, 0);
  for (size_t i = 0; i < units.size(); ++i) {
    units[i] = static_cast<char16_t>(byte(2 * i + high) << 8 | byte(2 * i + 1 - high));
  }
  using Converter = std::codecvt<char16_t, char8_t, std::mbstate_t>;
  std::u8string output(3 * units.size(), 0);
  std::mbstate_t state{};
  const char16_t* end = units.data() + units.size();
  const char16_t* read = nullptr;
  char8_t* written = nullptr;
  std::use_facet<Converter>(std::locale::classic())
      .out(state, units.data(), end, read, output.data(), output.data() + output.size(), written);
  if (read != end || input.size() % 2 != 0) {
    throw InputError("{} cannot be read as UTF-16; save it as UTF-8", path.string());
  }
  return {output.data(), written};
}

[[noreturn]] void refuse_gguf(const fs::path& path) {
  throw InputError(
      "{} is a GGUF file, which is not read; give the Hub id or the folder of the model that it "
      "was made from, in safetensors",
      path.string());
}

[[noreturn]] void refuse_pickle(const fs::path& path) {
  throw InputError(
      "{} is not read, as a pickle can run code; download the model as safetensors, or load it in "
      "transformers and call save_pretrained",
      path.string());
}

}  // namespace

std::unique_ptr<MappedFile> map_model_file(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) {
    const char* problem = !is_listed(path)          ? "is missing"
                          : fs::exists(path, error) ? "is not a file"
                                                    : "is a broken link";
    throw InputError("{} {}; download or copy it again", path.string(), problem);
  }
  auto file = std::make_unique<MappedFile>(path);
  if (file->bytes().empty()) {
    throw InputError("{} is empty; download or copy it again", path.string());
  }
  if (text_of(*file).starts_with("version https://git-lfs")) {
    throw InputError("{} is a Git LFS pointer, not the file itself; run `git lfs pull` there",
                     path.string());
  }
  return file;
}

ModelText::ModelText(const fs::path& path) : file_(map_model_file(path)) {
  const std::string_view text = text_of(*file_);
  if (!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF")) return;
  converted_ = from_utf16(text, path);
  file_.reset();
}

std::string_view ModelText::view() const {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  const std::string_view text = file_ ? text_of(*file_) : converted_;
  return text.substr(text.starts_with(kMark) ? kMark.size() : 0);
}

void refuse_other_format_by_name(const fs::path& path) {
  const fs::path type = path.extension();
  if (type == ".gguf") refuse_gguf(path);
  // Trainers leave other .bin files beside the weights.
  if (type == ".pt" || type == ".pth" || type == ".ckpt" ||
      (type == ".bin" && path.filename().string().starts_with("pytorch_model"))) {
    refuse_pickle(path);
  }
}

void refuse_other_format_by_content(const fs::path& path, const MappedFile& file) {
  const std::string_view text = text_of(file);
  if (text.starts_with("GGUF")) refuse_gguf(path);
  // torch.save writes a zip archive, and once wrote the bare pickle.
  if (text.starts_with("PK\x03\x04") || text.starts_with("\x80\x02\x8A")) refuse_pickle(path);
}

void refuse_other_formats_in(const fs::path& folder) {
  std::error_code unreadable;
  const std::set<fs::path> files(fs::directory_iterator(folder, unreadable), {});
  for (const fs::path& file : files) refuse_other_format_by_name(file);
}

bool is_listed(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

}  // namespace warploom
