// The calls that differ between operating systems.
#pragma once

#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <utility>

namespace warploom {

#ifdef _WIN32
inline constexpr bool kWindows = true;
#else
inline constexpr bool kWindows = false;
#endif

// Physical cores that this process may use, within its affinity mask and its cgroup's quota.
int usable_cores();

// Bytes that this process could still make resident, within its cgroup's limit.
size_t available_memory_bytes();

// As far as the process may. Many systems start it with 1,024, too few for a server's sockets.
void raise_open_file_limit();

// Windows calls the user's folder USERPROFILE, where libraries from Unix look for HOME.
void ensure_home_variable();

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using OpenFile = std::unique_ptr<std::FILE, CloseFile>;

// Binary, created if need be, and hidden from child processes. Null, with errno, on a failure.
OpenFile open_to_append(const std::filesystem::path& path);

// Until it is closed, and only against others who ask. False if one of them has the lock, and
// `wait` is not set. A file system without locks grants every one.
bool lock_file(std::FILE* file, bool wait);

// Waits until what was flushed is on the disk. False, with errno, on a failure.
bool sync_file(std::FILE* file);

// A whole file, mapped read-only. Throws InputError when it cannot be opened.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return bytes_; }

  // Takes `range` of bytes() out of this process's resident memory. It stays readable.
  void release(std::span<const std::byte> range) const;

  // Since it was opened, so that what was read may be wrong. To delete a file, or to give its name
  // to another, does not change it.
  bool has_changed() const;

 private:
  std::span<const std::byte> bytes_;
  OpenFile file_;
};

// To read a MappedFile where it has shrunk, or where its disk fails, ends a process. From now on
// such pages are zeros instead. It handles a signal, so it is only for programs.
void survive_lost_pages();

// Zeroed, page-aligned memory that becomes resident only where it is touched.
class HostMemory {
 public:
  enum class Pages { kSmall, kHuge };

  HostMemory() = default;
  HostMemory(size_t bytes, Pages pages);
  ~HostMemory();
  HostMemory(HostMemory&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  HostMemory& operator=(HostMemory&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }

  std::byte* data() const { return bytes_.data(); }
  size_t size() const { return bytes_.size(); }

  void discard();  // As when it was new, at the same address.

 private:
  std::span<std::byte> bytes_;
};

// A symbol of a shared library that then stays loaded, or null when either is missing.
void* find_library_symbol(const std::string& library, const std::string& symbol);

}  // namespace warploom
