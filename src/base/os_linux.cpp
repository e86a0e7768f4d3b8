#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <system_error>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/math.h"
#include "base/os.h"

namespace warploom {
namespace {

namespace fs = std::filesystem;

constexpr size_t kHugePageBytes = size_t{2} << 20;

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

std::string last_error() { return std::generic_category().message(errno); }

// The number that is word `index` of a file. "max" and -1, which mean no limit, give none.
std::optional<size_t> read_number(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t value = -1;
  for (int i = 0; i <= index; ++i) file >> value;
  if (!file || value < 0) return std::nullopt;
  return static_cast<size_t>(value);
}

// The number after `key` in a file of "key number" lines.
std::optional<size_t> read_field(const fs::path& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (size_t value = 0; word == key && file >> value) return value;
  }
  return std::nullopt;
}

// The folders of this process's cgroups and of their ancestors, whose limits apply as well. Lines
// are "0::/path" in version 2, and "id:controllers:/path" in version 1.
std::vector<fs::path> cgroup_folders() {
  std::vector<fs::path> folders;
  std::ifstream file("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    fs::path folder = fs::path("/sys/fs/cgroup") / controllers;
    folders.push_back(folder);
    for (const fs::path& part : fs::path(path).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

size_t physical_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) {
    return std::thread::hardware_concurrency();
  }
  std::set<size_t> cores;  // Each named by its first hardware thread.
  for (size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const auto path =
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu);
    cores.insert(read_number(path).value_or(cpu));
  }
  return cores.size();
}

// Of every MappedFile. No thread reads one while it has the mutex, so a fault's handler may take
// it.
struct Mappings {
  struct Entry {
    const std::byte* start = nullptr;
    timespec written{};
    bool has_lost_pages = false;
  };

  std::mutex mutex;
  std::map<const std::byte*, Entry> by_end;
};

Mappings& mappings() {
  static auto* all = new Mappings;  // It outlives static objects.
  return *all;
}

void replace_lost_pages(int signal, siginfo_t* fault, void* /*context*/) {
  const auto* address = static_cast<const std::byte*>(fault->si_addr);
  const std::scoped_lock lock(mappings().mutex);
  const auto found = mappings().by_end.upper_bound(address);
  if (found != mappings().by_end.end() && found->second.start <= address) {
    auto& [end, entry] = *found;
    entry.has_lost_pages = true;
    if (mmap(const_cast<std::byte*>(entry.start), end - entry.start, PROT_READ,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
      return;
    }
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

int usable_cores() {
  size_t cores = physical_cores();
  const auto limit = [&](std::optional<size_t> quota, std::optional<size_t> period) {
    if (quota && period && *period > 0) cores = std::min(cores, *quota / *period);
  };
  for (const fs::path& folder : cgroup_folders()) {
    limit(read_number(folder / "cpu.max"), read_number(folder / "cpu.max", 1));
    limit(read_number(folder / "cpu.cfs_quota_us"), read_number(folder / "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<size_t>(cores, 1));
}

size_t available_memory_bytes() {
  const std::optional<size_t> kibibytes = read_field("/proc/meminfo", "MemAvailable:");
  size_t bytes =
      kibibytes ? *kibibytes * 1024 : static_cast<size_t>(sysconf(_SC_AVPHYS_PAGES)) * page_bytes();
  for (const fs::path& folder : cgroup_folders()) {
    // A cgroup is charged for cached files, but gives them up before it runs out.
    const auto limit = [&](const char* maximum_file, const char* used_file,
                           const std::string& prefix) {
      const std::optional<size_t> maximum = read_number(folder / maximum_file);
      if (!maximum) return;
      size_t used = read_number(folder / used_file).value_or(0);
      for (const char* key : {"active_file", "inactive_file"}) {
        used -= std::min(used, read_field(folder / "memory.stat", prefix + key).value_or(0));
      }
      bytes = std::min(bytes, *maximum - std::min(*maximum, used));
    };
    limit("memory.max", "memory.current", "");
    limit("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return bytes;
}

MappedFile::MappedFile(const fs::path& path) {
  // O_NONBLOCK: opening a named pipe would otherwise wait for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) {
    throw InputError("cannot open {}: {}; check the path and its permissions", path.string(),
                     last_error());
  }
  file_.reset(fdopen(file, "r"));
  if (!file_) {
    close(file);
    throw std::bad_alloc();
  }
  std::string failure;
  struct stat status{};
  if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode)) {
    failure = "it is not a regular file";
  } else if (const auto size = static_cast<size_t>(status.st_size); size > 0) {
    void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
    if (data == MAP_FAILED) {
      failure = last_error();
    } else {
      bytes_ = {static_cast<const std::byte*>(data), size};
      const std::scoped_lock lock(mappings().mutex);
      mappings().by_end[bytes_.data() + size] = {bytes_.data(), status.st_mtim};
    }
  }
  if (!failure.empty()) throw InputError("cannot read {}: {}", path.string(), failure);
}

MappedFile::~MappedFile() {
  if (bytes_.empty()) return;
  {
    const std::scoped_lock lock(mappings().mutex);
    mappings().by_end.erase(bytes_.data() + bytes_.size());
  }
  munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

bool MappedFile::has_changed() const {
  if (bytes_.empty()) return false;
  struct stat status{};
  if (fstat(fileno(file_.get()), &status) != 0) return true;
  const std::scoped_lock lock(mappings().mutex);
  const auto& [start, written, has_lost_pages] =
      mappings().by_end.at(bytes_.data() + bytes_.size());
  return has_lost_pages || status.st_size != std::ssize(bytes_) ||
         status.st_mtim.tv_sec != written.tv_sec || status.st_mtim.tv_nsec != written.tv_nsec;
}

void survive_lost_pages() {
  struct sigaction action{};
  action.sa_sigaction = replace_lost_pages;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

void MappedFile::release(std::span<const std::byte> range) const {
  if (range.empty()) return;
  // A fault maps the neighbours of a page too, so a reader of `range` has brought back some of what
  // was released before it.
  constexpr size_t kFaultAroundBytes = size_t{64} << 10;
  const auto offset = static_cast<size_t>(range.data() - bytes_.data());
  const size_t begin = (offset - std::min(offset, kFaultAroundBytes)) / page_bytes() * page_bytes();
  const size_t end = std::min(offset + range.size() + kFaultAroundBytes, bytes_.size());
  madvise(const_cast<std::byte*>(bytes_.data()) + begin, end - begin, MADV_DONTNEED);
}

HostMemory::HostMemory(size_t bytes, Pages pages) {
  if (bytes == 0) return;
  // Huge pages need an aligned address: map more than asked for, and give back both ends.
  const size_t alignment = pages == Pages::kHuge ? kHugePageBytes : page_bytes();
  const size_t kept = round_up(bytes, page_bytes());
  const size_t spare = alignment - page_bytes();
  void* mapped = mmap(nullptr, kept + spare, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) {
    throw Error("cannot reserve {} MiB of memory: {}", ceil_div(bytes, size_t{1} << 20),
                last_error());
  }
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t before = round_up<uintptr_t>(address, alignment) - address;
  std::byte* data = static_cast<std::byte*>(mapped) + before;
  if (before > 0) munmap(mapped, before);
  if (spare > before) munmap(data + kept, spare - before);
  madvise(data, kept, pages == Pages::kHuge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  bytes_ = {data, bytes};
}

HostMemory::~HostMemory() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

void HostMemory::discard() {
  if (!bytes_.empty()) madvise(bytes_.data(), bytes_.size(), MADV_DONTNEED);
}

void raise_open_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void ensure_home_variable() {}

OpenFile open_to_append(const fs::path& path) { return OpenFile(std::fopen(path.c_str(), "ae")); }

bool lock_file(std::FILE* file, bool wait) {
  return flock(fileno(file), LOCK_EX | (wait ? 0 : LOCK_NB)) == 0 || errno != EWOULDBLOCK;
}

bool sync_file(std::FILE* file) { return fsync(fileno(file)) == 0; }

void* find_library_symbol(const std::string& library, const std::string& symbol) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  return handle != nullptr ? dlsym(handle, symbol.c_str()) : nullptr;
}

}  // namespace warploom
