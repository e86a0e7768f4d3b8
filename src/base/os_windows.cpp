#include <windows.h>
// These need windows.h.
#include <fcntl.h>
#include <io.h>

#include <algorithm>
#include <codecvt>
#include <cstdlib>
#include <system_error>
#include <vector>

#include "base/error.h"
#include "base/math.h"
#include "base/os.h"

// libstdc++ 12 spells a path out in UTF-8, but reads a string into one through the C locale, which
// msvcrt.dll cannot set to UTF-8. The linker puts this in the place of that conversion,
// std::codecvt<wchar_t, char>::do_in, so that every std::filesystem::path takes UTF-8.
std::codecvt_base::result widen_utf8(const void* facet, std::mbstate_t& state, const char* from,
                                     const char* from_end, const char*& from_next, wchar_t* to,
                                     wchar_t* to_end, wchar_t*& to_next) asm(WARPLOOM_WIDEN);

std::codecvt_base::result widen_utf8(const void* /*facet*/, std::mbstate_t& state, const char* from,
                                     const char* from_end, const char*& from_next, wchar_t* to,
                                     wchar_t* to_end, wchar_t*& to_next) {
  return std::codecvt_utf8_utf16<wchar_t>().in(state, from, from_end, from_next, to, to_end,
                                               to_next);
}

namespace warploom {
namespace {

namespace fs = std::filesystem;

std::string last_error() {
  return std::system_category().message(static_cast<int>(GetLastError()));
}

// Windows promises no more memory than it has, with its page file. Pages stay untouched until used.
std::byte* commit(std::byte* address, size_t bytes) {
  void* memory = VirtualAlloc(address, bytes, MEM_COMMIT | (address == nullptr ? MEM_RESERVE : 0),
                              PAGE_READWRITE);
  if (memory != nullptr) return static_cast<std::byte*>(memory);
  throw Error("cannot reserve {} MiB of memory: {}", ceil_div(bytes, size_t{1} << 20),
              last_error());
}

}  // namespace

// Those of the process's processor group, which has up to 64 hardware threads.
int usable_cores() {
  DWORD_PTR allowed = 0;
  DWORD_PTR all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(bytes / sizeof(parts[0]));
  GetLogicalProcessorInformation(parts.data(), &bytes);
  const auto cores = std::ranges::count_if(parts, [&](const auto& part) {
    return part.Relationship == RelationProcessorCore && (part.ProcessorMask & allowed) != 0;
  });
  return std::max(static_cast<int>(cores), 1);
}

size_t available_memory_bytes() {
  MEMORYSTATUSEX status{.dwLength = sizeof(status)};
  GlobalMemoryStatusEx(&status);
  return std::min(status.ullAvailPhys, status.ullAvailPageFile);
}

void raise_open_file_limit() {}

void ensure_home_variable() {
  const wchar_t* profile = _wgetenv(L"USERPROFILE");
  if (profile != nullptr && GetEnvironmentVariableW(L"HOME", nullptr, 0) == 0) {
    SetEnvironmentVariableW(L"HOME", profile);
  }
}

OpenFile open_to_append(const fs::path& path) { return OpenFile(_wfopen(path.c_str(), L"abN")); }

// Locks here bar reading too, so this one is on a byte that no file reaches.
bool lock_file(std::FILE* file, bool wait) {
  OVERLAPPED place{};
  place.OffsetHigh = MAXLONG;
  const DWORD flags = LOCKFILE_EXCLUSIVE_LOCK | (wait ? 0 : LOCKFILE_FAIL_IMMEDIATELY);
  const auto handle = reinterpret_cast<HANDLE>(_get_osfhandle(_fileno(file)));
  return LockFileEx(handle, flags, 0, 1, 0, &place) || GetLastError() != ERROR_LOCK_VIOLATION;
}

bool sync_file(std::FILE* file) { return _commit(_fileno(file)) == 0; }

MappedFile::MappedFile(const fs::path& path) {
  // Backup semantics let a folder be opened, so that it can be named as one.
  const HANDLE file = CreateFileW(path.c_str(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE,
                                  nullptr, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr);
  if (file == INVALID_HANDLE_VALUE) {
    throw InputError("cannot open {}: {}; check the path and its permissions", path.string(),
                     last_error());
  }
  std::string failure;
  FILE_STANDARD_INFO status{};
  if (GetFileType(file) != FILE_TYPE_DISK ||
      !GetFileInformationByHandleEx(file, FileStandardInfo, &status, sizeof(status)) ||
      status.Directory) {
    failure = "it is not a regular file";
  } else if (const auto size = static_cast<size_t>(status.EndOfFile.QuadPart); size > 0) {
    const HANDLE mapping = CreateFileMappingW(file, nullptr, PAGE_READONLY, 0, 0, nullptr);
    const void* data =
        mapping != nullptr ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : nullptr;
    if (data == nullptr) {
      failure = last_error();
    } else {
      bytes_ = {static_cast<const std::byte*>(data), size};
    }
    if (mapping != nullptr) CloseHandle(mapping);
  }
  if (!failure.empty()) {
    CloseHandle(file);
    throw InputError("cannot read {}: {}", path.string(), failure);
  }
  file_.reset(_fdopen(_open_osfhandle(reinterpret_cast<intptr_t>(file), _O_RDONLY), "rb"));
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) UnmapViewOfFile(bytes_.data());
}

// To unlock pages that are not locked takes them out of the working set.
void MappedFile::release(std::span<const std::byte> range) const {
  if (!range.empty()) VirtualUnlock(const_cast<std::byte*>(range.data()), range.size());
}

// While it is open, nobody may write to it.
bool MappedFile::has_changed() const { return false; }

void survive_lost_pages() {}

// Huge pages would need a privilege that users lack.
HostMemory::HostMemory(size_t bytes, Pages /*pages*/) {
  if (bytes > 0) bytes_ = {commit(nullptr, bytes), bytes};
}

HostMemory::~HostMemory() {
  if (!bytes_.empty()) VirtualFree(bytes_.data(), 0, MEM_RELEASE);
}

void HostMemory::discard() {
  if (bytes_.empty()) return;
  VirtualFree(bytes_.data(), bytes_.size(), MEM_DECOMMIT);
  commit(bytes_.data(), bytes_.size());
}

// Only from the system's folder, where drivers are: the current one could hold anything.
void* find_library_symbol(const std::string& library, const std::string& symbol) {
  const HMODULE module = LoadLibraryExA(library.c_str(), nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32);
  if (module == nullptr) return nullptr;
  return reinterpret_cast<void*>(GetProcAddress(module, symbol.c_str()));
}

}  // namespace warploom
