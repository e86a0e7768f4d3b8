#include <windows.h>

// Keeps the DLL loaded for the life of the process, as -z nodelete does on Linux.
extern "C" BOOL WINAPI DllMain(HINSTANCE self, DWORD reason, void* /*reserved*/) {
  constexpr DWORD kFlags = GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS;
  HMODULE pinned = nullptr;
  return reason != DLL_PROCESS_ATTACH ||
         GetModuleHandleExW(kFlags, reinterpret_cast<const wchar_t*>(self), &pinned);
}
