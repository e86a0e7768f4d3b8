// The calls that differ between operating systems.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

namespace warploom {

// Physical cores that this process may use, within its affinity mask and its cgroup's quota.
int usable_cores();

// Bytes that this process could still make resident, within its cgroup's limit.
size_t available_memory_bytes();

// As far as the process may. Many systems start it with 1,024, too few for a server's sockets.
void raise_open_file_limit();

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

 private:
  std::span<const std::byte> bytes_;
};

// Zeroed, page-aligned memory that becomes resident only where it is touched.
class HostMemory {
 public:
  enum class Pages { kSmall, kHuge };

  HostMemory() = default;
  HostMemory(size_t bytes, Pages pages);
  ~HostMemory();
  HostMemory(HostMemory&& other) noexcept;
  HostMemory& operator=(HostMemory&& other) noexcept;

  std::byte* data() const { return bytes_.data(); }
  size_t size() const { return bytes_.size(); }

  void discard();  // As when it was new, at the same address.

 private:
  std::span<std::byte> bytes_;
};

// A symbol of a shared library that then stays loaded, or null when either is missing.
void* find_library_symbol(const std::string& library, const std::string& symbol);

}  // namespace warploom
