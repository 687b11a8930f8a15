// Implements files.h with Windows' overlapped I/O. Each operation has its own event, since a
// completion port would tie a file to one thread's queue.
#ifdef _WIN32
#include <windows.h>
#include <winioctl.h>

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "core/error.h"
#include "platform/files.h"

namespace dw::platform {
namespace {

constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
constexpr DWORD kPage = 4096;

// FILE_REGION_INFO and FILE_REGION_OUTPUT, which MinGW's headers lack.
struct Region {
  std::int64_t offset;
  std::int64_t length;
  DWORD usage;  // 0 past the valid data length
  DWORD reserved;
};

struct Regions {
  DWORD flags;
  DWORD total_count;
  DWORD count;
  DWORD reserved;
  std::array<Region, 2> entries;  // the valid part, and the rest
};

HANDLE native(Handle handle) { return std::bit_cast<HANDLE>(handle); }

void check(BOOL succeeded) {
  if (succeeded == FALSE) throw SystemError(static_cast<std::int32_t>(GetLastError()));
}

// Retries a refused open: an antivirus program or the indexer may hold a new file for a moment.
template <class Open>
Handle open_patiently(const Open& open) {
  for (DWORD pause = 1;; pause *= 2) {
    const auto handle = std::bit_cast<Handle>(open());
    if (handle != kNoHandle) return handle;
    const DWORD error = GetLastError();
    if ((error != ERROR_ACCESS_DENIED && error != ERROR_SHARING_VIOLATION) || pause > 256) {
      throw SystemError(static_cast<std::int32_t>(error));
    }
    Sleep(pause);
  }
}

DWORD unit_of(Handle file) {
  FILE_STORAGE_INFO storage{};
  if (GetFileInformationByHandleEx(native(file), FileStorageInfo, &storage, sizeof storage) == 0) {
    return kPage;
  }
  const DWORD sector =
      std::max({kPage, storage.LogicalBytesPerSector, storage.PhysicalBytesPerSectorForAtomicity,
                storage.PhysicalBytesPerSectorForPerformance});
  return std::min<DWORD>(std::bit_ceil(sector), 1 << 16);  // VirtualAlloc aligns to no more.
}

BY_HANDLE_FILE_INFORMATION status_of(Handle file) {
  BY_HANDLE_FILE_INFORMATION status{};
  check(GetFileInformationByHandle(native(file), &status));
  return status;
}

std::uint64_t joined(DWORD high, DWORD low) { return (std::uint64_t{high} << 32) | low; }

BOOL move(Handle file, const Operation& operation, DWORD* moved, OVERLAPPED& request) {
  request.Offset = static_cast<DWORD>(operation.offset);
  request.OffsetHigh = static_cast<DWORD>(operation.offset >> 32);
  const auto bytes = static_cast<DWORD>(operation.bytes);
  return operation.is_write ? WriteFile(native(file), operation.memory, bytes, moved, &request)
                            : ReadFile(native(file), operation.memory, bytes, moved, &request);
}

Completion failure(size_t slot) {
  switch (const DWORD error = GetLastError()) {
    case ERROR_HANDLE_EOF:
    case ERROR_INVALID_PARAMETER:
    case ERROR_NOT_SUPPORTED:
    case ERROR_INVALID_USER_BUFFER:  // This and the rest: too much is in flight.
    case ERROR_NOT_ENOUGH_MEMORY:
    case ERROR_NOT_ENOUGH_QUOTA:
    case ERROR_NO_SYSTEM_RESOURCES:
    case ERROR_WORKING_SET_QUOTA: return {.slot = slot, .bytes = 0, .error = 0};
    default: return {.slot = slot, .bytes = 0, .error = static_cast<std::int32_t>(error)};
  }
}

class OverlappedQueue final : public DirectQueue {
 public:
  explicit OverlappedQueue(size_t depth) : slots_(depth) {
    in_flight_.reserve(depth);
    for (Slot& slot : slots_) {
      slot.event.reset(CreateEventW(nullptr, TRUE, FALSE, nullptr));
      if (!slot.event) throw Error(DW_FAILED, "Windows is out of handles. Lower queue_depth.");
    }
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): in_flight_ has room for every slot.
  std::optional<Completion> start(size_t index, Handle file,
                                  const Operation& operation) noexcept override {
    Slot& slot = slots_[index];
    slot.file = file;
    slot.request = {};
    slot.request.hEvent = slot.event.get();
    if (move(file, operation, nullptr, slot.request) == 0 && GetLastError() != ERROR_IO_PENDING) {
      return failure(index);
    }
    in_flight_.push_back(index);
    return std::nullopt;
  }

  Completion finish() noexcept override {
    const size_t oldest = in_flight_.front();
    in_flight_.erase(in_flight_.begin());
    Slot& slot = slots_[oldest];
    DWORD moved = 0;
    if (GetOverlappedResult(native(slot.file), &slot.request, &moved, TRUE) == 0) {
      return failure(oldest);
    }
    return {.slot = oldest, .bytes = moved, .error = 0};
  }

 private:
  struct Close {
    void operator()(HANDLE event) const { CloseHandle(event); }
  };
  struct Slot {
    std::unique_ptr<void, Close> event;
    Handle file = kNoHandle;
    OVERLAPPED request{};
  };

  std::vector<Slot> slots_;
  std::vector<size_t> in_flight_;
};

}  // namespace

void File::open(const void* path, Handle lent, bool for_writing) {
  const DWORD access = for_writing ? GENERIC_WRITE | FILE_READ_ATTRIBUTES : GENERIC_READ;
  if (lent != kNoHandle) {
    // Writing nothing fails if the lender may not write. Reopening alone would grant it.
    DWORD moved = 0;
    if (for_writing) check(WriteFile(native(lent), "", 0, &moved, nullptr));
    buffered_ = open_patiently([&] { return ReOpenFile(native(lent), access, kShareAll, 0); });
  } else {
    buffered_ = open_patiently([&] {
      return CreateFileW(static_cast<const wchar_t*>(path), access, kShareAll, nullptr,
                         for_writing ? OPEN_ALWAYS : OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr);
    });
  }
  const BY_HANDLE_FILE_INFORMATION status = status_of(buffered_);
  id_ = {status.dwVolumeSerialNumber, joined(status.nFileIndexHigh, status.nFileIndexLow)};
  constexpr DWORD kDirect = FILE_FLAG_NO_BUFFERING | FILE_FLAG_OVERLAPPED;
  direct_ = std::bit_cast<Handle>(ReOpenFile(native(buffered_), access, kShareAll, kDirect));
  if (direct_ != kNoHandle) unit_ = unit_of(buffered_);
}

std::int32_t File::close() noexcept {
  DWORD error = 0;
  for (Handle* each : {&direct_, &buffered_}) {
    const Handle handle = std::exchange(*each, kNoHandle);
    if (handle != kNoHandle && CloseHandle(native(handle)) == 0) error = GetLastError();
  }
  return static_cast<std::int32_t>(error);
}

std::optional<std::int64_t> File::size() const {
  const BY_HANDLE_FILE_INFORMATION status = status_of(buffered_);
  return static_cast<std::int64_t>(joined(status.nFileSizeHigh, status.nFileSizeLow));
}

void File::cut_to(std::int64_t size) const {
  FILE_END_OF_FILE_INFO end{};
  end.EndOfFile.QuadPart = size;
  check(SetFileInformationByHandle(native(buffered_), FileEndOfFileInfo, &end, sizeof end));
}

std::optional<std::int64_t> File::valid_length() const {
  Regions regions{};
  DWORD returned = 0;
  if (DeviceIoControl(native(buffered_), FSCTL_QUERY_FILE_REGIONS, nullptr, 0, &regions,
                      sizeof regions, &returned, nullptr) == 0 ||
      regions.count == 0) {
    return size();  // Not every file system answers, and the two differ only in a pre-sized file.
  }
  const Region& first = regions.entries[0];
  return first.usage == 0 ? first.offset : first.offset + first.length;
}

// Does nothing: setting the size would not advance the valid data length, so no write would gain.
// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
void File::reserve(std::int64_t /*offset*/, std::int64_t /*bytes*/) const {}

std::int64_t File::move_buffered(const Operation& operation) const {
  OVERLAPPED position{};
  DWORD moved = 0;
  if (move(buffered_, operation, &moved, position) == 0 && GetLastError() != ERROR_HANDLE_EOF) {
    check(FALSE);
  }
  return moved;
}

std::unique_ptr<DirectQueue> DirectQueue::create(size_t depth) {
  return std::make_unique<OverlappedQueue>(depth);
}

}  // namespace dw::platform
#endif
