// Rewrites the DLL's import table. Wine ends an overlapped call before it returns, which would
// hide a buffer that is reused too early, so here the work is put off until it is waited for.
#ifdef _WIN32
#include <windows.h>
#include <winioctl.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "layer.h"

namespace layer {

const int32_t kIoError = ERROR_IO_DEVICE;
const int32_t kDiskFull = ERROR_DISK_FULL;

namespace {

struct Move {
  bool is_write;
  void* memory;
  DWORD bytes;
};

std::mutex mutex;
std::map<HANDLE, bool> is_direct;  // of the handles that the library holds
thread_local std::map<OVERLAPPED*, Move> put_off;
SIZE_T working_set = 200 << 10;  // Windows' default minimum

BOOL failing(DWORD error) {
  SetLastError(error);
  return FALSE;
}

bool fails(const char* function) {
  if (enter(function, Call::kPlain) == Fault::kNone) return false;
  SetLastError(ERROR_IO_DEVICE);
  return true;
}

HANDLE noted(HANDLE handle, bool direct) {
  if (handle == INVALID_HANDLE_VALUE || handle == nullptr) return handle;
  const std::scoped_lock lock(mutex);
  is_direct[handle] = direct;
  note_handles(1);
  return handle;
}

bool open_fails(const char* function) {
  const Fault fault = enter(function, Call::kInterruptible);
  SetLastError(fault == Fault::kError ? ERROR_IO_DEVICE : ERROR_SHARING_VIOLATION);
  return fault != Fault::kNone;
}

HANDLE create_file(LPCWSTR path, DWORD access, DWORD share, LPSECURITY_ATTRIBUTES security,
                   DWORD disposition, DWORD flags, HANDLE model) {
  if (open_fails("CreateFileW")) return INVALID_HANDLE_VALUE;
  return noted(CreateFileW(path, access, share, security, disposition, flags, model), false);
}

HANDLE reopen_file(HANDLE file, DWORD access, DWORD share, DWORD flags) {
  const bool direct = (flags & FILE_FLAG_NO_BUFFERING) != 0;
  if (open_fails("ReOpenFile") || (direct && settings().refuses_direct_open)) {
    return INVALID_HANDLE_VALUE;
  }
  return noted(ReOpenFile(file, access, share, flags), direct);
}

HANDLE create_event(LPSECURITY_ATTRIBUTES security, BOOL manual, BOOL initial, LPCWSTR name) {
  if (fails("CreateEventW")) return nullptr;
  return noted(CreateEventW(security, manual, initial, name), false);
}

BOOL close_handle(HANDLE handle) {
  const std::scoped_lock lock(mutex);
  if (is_direct.erase(handle) == 0) return CloseHandle(handle);  // a thread
  note_handles(-1);
  return CloseHandle(handle) != 0 && !fails("CloseHandle") ? TRUE : FALSE;
}

int64_t offset_of(const OVERLAPPED& request) {
  return (int64_t{request.OffsetHigh} << 32) | request.Offset;
}

BOOL carry_out(HANDLE file, const Move& move, DWORD* moved, OVERLAPPED* request) {
  if (move.is_write && offset_of(*request) + move.bytes > settings().disk_bytes) {
    return failing(ERROR_DISK_FULL);
  }
  return move.is_write ? WriteFile(file, move.memory, move.bytes, moved, request)
                       : ReadFile(file, move.memory, move.bytes, moved, request);
}

BOOL start(HANDLE file, Move move, DWORD* moved, OVERLAPPED* request) {
  const Fault fault = enter(move.is_write ? "WriteFile" : "ReadFile", Call::kMove);
  if (fault == Fault::kError) return failing(ERROR_IO_DEVICE);
  if (request == nullptr) return WriteFile(file, move.memory, move.bytes, moved, nullptr);
  std::unique_lock lock(mutex);
  const bool direct = is_direct.at(file);
  lock.unlock();
  if (fault == Fault::kInterrupt && direct) return failing(ERROR_NO_SYSTEM_RESOURCES);
  if (fault == Fault::kShort) move.bytes = static_cast<DWORD>(shortened(move.bytes, direct));
  if (!direct) {
    note_buffered(move.is_write, move.bytes, offset_of(*request));
    return carry_out(file, move, moved, request);
  }
  const auto key = reinterpret_cast<uint64_t>(request);
  if (!start_direct(key, move.is_write, move.memory, move.bytes, offset_of(*request))) {
    return failing(ERROR_INVALID_PARAMETER);
  }
  put_off[request] = move;
  return failing(ERROR_IO_PENDING);
}

BOOL read_file(HANDLE file, void* memory, DWORD bytes, DWORD* moved, OVERLAPPED* request) {
  return start(file, {.is_write = false, .memory = memory, .bytes = bytes}, moved, request);
}

BOOL write_file(HANDLE file, void* memory, DWORD bytes, DWORD* moved, OVERLAPPED* request) {
  return start(file, {.is_write = true, .memory = memory, .bytes = bytes}, moved, request);
}

BOOL overlapped_result(HANDLE file, OVERLAPPED* request, DWORD* moved, BOOL waits) {
  const Move move = put_off.extract(request).mapped();
  end_direct(reinterpret_cast<uint64_t>(request));
  const Fault fault = enter("GetOverlappedResult", Call::kMoveResult);
  if (fault != Fault::kNone) {
    return failing(fault == Fault::kError ? ERROR_IO_DEVICE : ERROR_WORKING_SET_QUOTA);
  }
  if (carry_out(file, move, nullptr, request) == 0 && GetLastError() != ERROR_IO_PENDING) {
    return FALSE;
  }
  return GetOverlappedResult(file, request, moved, waits);
}

BOOL file_information(HANDLE file, BY_HANDLE_FILE_INFORMATION* information) {
  return fails("GetFileInformationByHandle") ? FALSE
                                             : GetFileInformationByHandle(file, information);
}

BOOL storage_information(HANDLE /*file*/, int /*kind*/, FILE_STORAGE_INFO* storage,
                         DWORD /*size*/) {
  if (fails("GetFileInformationByHandleEx")) return FALSE;
  *storage = {};
  storage->LogicalBytesPerSector = 512;
  storage->PhysicalBytesPerSectorForAtomicity = static_cast<ULONG>(settings().sector);
  return TRUE;
}

BOOL set_information(HANDLE file, FILE_INFO_BY_HANDLE_CLASS kind, void* information, DWORD size) {
  if (fails("SetFileInformationByHandle")) return FALSE;
  return SetFileInformationByHandle(file, kind, information, size);
}

// Answers FSCTL_QUERY_FILE_REGIONS, in the layout of [MS-FSCC] 2.3.56.
BOOL device_control(HANDLE file, DWORD code, void* input, DWORD input_size, void* output,
                    DWORD output_size, DWORD* returned, OVERLAPPED* request) {
  if (fails("DeviceIoControl")) return FALSE;
  if (code != FSCTL_QUERY_FILE_REGIONS || !settings().tells_valid_length) {
    return DeviceIoControl(file, code, input, input_size, output, output_size, returned, request);
  }
  LARGE_INTEGER size{};
  GetFileSizeEx(file, &size);
  const int64_t valid = valid_length();
  std::vector<std::array<int64_t, 3>> regions;  // offset, length and usage
  if (valid > 0) regions.push_back({0, valid, 1});
  if (valid < size.QuadPart) regions.push_back({valid, size.QuadPart - valid, 0});
  const auto count = static_cast<DWORD>(regions.size());
  const std::array<DWORD, 4> header{0, count, count, 0};
  *returned = static_cast<DWORD>(sizeof header + (count * sizeof regions[0]));
  if (*returned > output_size) return failing(ERROR_MORE_DATA);
  std::memcpy(output, header.data(), sizeof header);
  std::memcpy(static_cast<char*>(output) + sizeof header, regions.data(),
              count * sizeof regions[0]);
  return TRUE;
}

int64_t size_at(void* start) {
  MEMORY_BASIC_INFORMATION region{};
  VirtualQuery(start, &region, sizeof region);
  return static_cast<int64_t>(region.RegionSize);
}

void* virtual_alloc(void* hint, SIZE_T bytes, DWORD kind, DWORD access) {
  if (fails("VirtualAlloc")) return nullptr;
  void* const start = VirtualAlloc(hint, bytes, kind, access);
  note_memory(size_at(start));
  return start;
}

BOOL virtual_free(void* start, SIZE_T bytes, DWORD kind) {
  note_memory(-size_at(start));
  return VirtualFree(start, bytes, kind);
}

BOOL get_working_set(HANDLE /*process*/, SIZE_T* least, SIZE_T* most) {
  *least = working_set;
  *most = working_set + (1 << 20);
  return TRUE;
}

BOOL set_working_set(HANDLE /*process*/, SIZE_T least, SIZE_T most) {
  if (least > most) return failing(ERROR_INVALID_PARAMETER);
  note_memory(static_cast<int64_t>(least - working_set));
  working_set = least;
  return TRUE;
}

BOOL virtual_lock(void* /*start*/, SIZE_T bytes) {
  return settings().refuses_lock || bytes >= working_set ? failing(ERROR_WORKING_SET_QUOTA) : TRUE;
}

template <class Function>
void redirect(std::string_view name, Function* hook) {
  char* const base = reinterpret_cast<char*>(GetModuleHandleW(L"deepwheel.dll"));
  const auto* headers = reinterpret_cast<IMAGE_NT_HEADERS*>(
      base + reinterpret_cast<IMAGE_DOS_HEADER*>(base)->e_lfanew);
  const DWORD imports =
      headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
  for (auto* dll = reinterpret_cast<IMAGE_IMPORT_DESCRIPTOR*>(base + imports); dll->Name != 0;
       ++dll) {
    auto* address = reinterpret_cast<Function**>(base + dll->FirstThunk);
    for (auto* each = reinterpret_cast<ULONGLONG*>(base + dll->OriginalFirstThunk); *each != 0;
         ++each, ++address) {
      if (name != base + *each + offsetof(IMAGE_IMPORT_BY_NAME, Name)) continue;
      DWORD before = 0;
      VirtualProtect(static_cast<void*>(address), sizeof *address, PAGE_READWRITE, &before);
      *address = hook;
      return;
    }
  }
  throw std::runtime_error("the DLL does not import " + std::string(name));
}

}  // namespace

void install() {
  redirect("CreateFileW", create_file);
  redirect("ReOpenFile", reopen_file);
  redirect("CreateEventW", create_event);
  redirect("CloseHandle", close_handle);
  redirect("ReadFile", read_file);
  redirect("WriteFile", write_file);
  redirect("GetOverlappedResult", overlapped_result);
  redirect("GetFileInformationByHandle", file_information);
  redirect("GetFileInformationByHandleEx", storage_information);
  redirect("SetFileInformationByHandle", set_information);
  redirect("DeviceIoControl", device_control);
  redirect("VirtualAlloc", virtual_alloc);
  redirect("VirtualFree", virtual_free);
  redirect("GetProcessWorkingSetSize", get_working_set);
  redirect("SetProcessWorkingSetSize", set_working_set);
  redirect("VirtualLock", virtual_lock);
}

}  // namespace layer
#endif
