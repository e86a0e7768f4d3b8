/* Starts the command in its one argument, and gives it a Ctrl-Break after a line of input. Wine's
 * console has no such key, so this does what Windows does: it starts a thread at CtrlRoutine. */
#include <stdio.h>
#include <windows.h>

int main(int argc, char** argv) {
  STARTUPINFOA startup = {.cb = sizeof(startup)};
  PROCESS_INFORMATION child;
  if (argc != 2 ||
      !CreateProcessA(NULL, argv[1], NULL, NULL, TRUE, 0, NULL, NULL, &startup, &child)) {
    return 100;
  }
  getchar();
  const FARPROC routine = GetProcAddress(GetModuleHandleA("kernel32.dll"), "CtrlRoutine");
  CreateRemoteThread(child.hProcess, NULL, 0, (LPTHREAD_START_ROUTINE)(void*)routine,
                     (void*)CTRL_BREAK_EVENT, 0, NULL);
  if (WaitForSingleObject(child.hProcess, 60000) != WAIT_OBJECT_0)
    TerminateProcess(child.hProcess, 101);
  DWORD status = 101;
  GetExitCodeProcess(child.hProcess, &status);
  return (int)status;
}
