// dw_read_parameters: reads Python lists of tensors through DLPack.
#include <array>
#include <cstring>
#include <optional>

#include "api/dlpack.h"
#include "deepwheel.h"

namespace dw {
namespace {

struct DenseArray {
  void* data;
  int64_t size;
  uint8_t type;
};

std::optional<uint8_t> type_of(const dlpack::Tensor& view) {
  if (view.type_lanes != 1) return {};
  if (view.type_code == dlpack::kFloat && view.type_bits == 32) return DW_FLOAT32;
  if (view.type_code == dlpack::kFloat && view.type_bits == 16) return DW_FLOAT16;
  if (view.type_code == dlpack::kBfloat && view.type_bits == 16) return DW_BFLOAT16;
  return {};
}

std::optional<int64_t> size_if_contiguous(const dlpack::Tensor& view) {
  int64_t size = 1;
  for (int32_t axis = view.dimensions - 1; axis >= 0; --axis) {
    if (view.strides != nullptr && view.shape[axis] > 1 && view.strides[axis] != size) return {};
    size *= view.shape[axis];
  }
  return size;
}

// Whether a contiguous tensor lies within its storage, which may have been shrunk under it.
bool fits(const dw_storage_api& api, void* object, int64_t size, int64_t item_bytes) {
  void* tensor = nullptr;
  if (api.open(object, &tensor) != 0) return false;
  int64_t held = 0;
  int64_t offset = 0;
  const bool is_known = api.bytes(tensor, &held) == 0 && api.offset(tensor, &offset) == 0;
  api.close(tensor);
  return is_known && offset + size <= held / item_bytes;
}

// Reads one tensor of a list. The result is empty unless it is dense, of a floating-point type and
// on the right device.
std::optional<DenseArray> read(const dw_tensor_lists& lists, void* list, int64_t index) {
  const auto& api = *static_cast<const dlpack::ExchangeApi*>(lists.dlpack_exchange_api);
  void* object = lists.get_item(list, index);
  dlpack::Tensor view{};
  if (object == nullptr || api.view_from_python == nullptr) return {};
  if (api.view_from_python(object, &view) != 0) return {};
  const bool is_on_that_gpu = view.device_type == dlpack::kCuda && view.device_id == lists.gpu;
  if (lists.gpu == DW_CPU ? view.device_type != dlpack::kCpu : !is_on_that_gpu) return {};
  const auto type = type_of(view);
  const auto size = size_if_contiguous(view);
  if (!type || !size || (view.data == nullptr && *size > 0)) return {};
  const bool is_checked = lists.storages.open != nullptr && *size > 0;
  if (is_checked && !fits(lists.storages, object, *size, view.type_bits / 8)) return {};
  void* data = view.data == nullptr ? nullptr : static_cast<char*>(view.data) + view.byte_offset;
  return DenseArray{.data = data, .size = *size, .type = *type};
}

// A step leaves the caches cold, so reading a tensor is mostly a wait for its Python object and
// then for torch's record of it. The object's first field is likely to point there. A wrong guess
// only wastes the prefetch.
void prefetch_after(const dw_tensor_lists& lists, int64_t index) {
  constexpr int64_t kAhead = 2;
  constexpr uintptr_t kRecordBytes = 256;
  if (index + (2 * kAhead) >= lists.count) return;
  for (void* list : {lists.params, lists.grads, lists.means, lists.squares}) {
    const void* later = list == nullptr ? nullptr : lists.get_item(list, index + (2 * kAhead));
    if (later == nullptr) continue;
    __builtin_prefetch(later);
    std::array<uintptr_t, 3> words{};  // Python's header, and the first field
    std::memcpy(words.data(), lists.get_item(list, index + kAhead), sizeof(words));
    for (uintptr_t line = 0; line < kRecordBytes; line += 64) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(words[2] + line));
    }
  }
}

// Reads one parameter with its gradient and moments. The result is empty unless they fit together.
std::optional<dw_parameter> read_row(const dw_tensor_lists& lists, int64_t index) {
  const auto param = read(lists, lists.params, index);
  if (!param) return {};
  const auto read_alike = [&](void* list) -> std::optional<DenseArray> {
    if (list == nullptr) return DenseArray{};
    const auto array = read(lists, list, index);
    return array && array->size == param->size ? array : std::nullopt;
  };
  // One at a time: after a failure Python has an exception set, and must not be called again.
  const auto grad = read_alike(lists.grads);
  if (!grad) return {};
  const auto mean = read_alike(lists.means);
  if (!mean) return {};
  const auto square = read_alike(lists.squares);
  if (!square) return {};
  if (lists.means != nullptr && lists.squares != nullptr && mean->type != square->type) return {};
  return dw_parameter{
      .param = param->data,
      .grad = grad->data,
      .mean = mean->data,
      .square = square->data,
      .copy = nullptr,
      .size = param->size,
      .step = lists.steps[index],
      .group = static_cast<int32_t>(lists.groups[index]),
      .param_type = param->type,
      .grad_type = grad->type,
      .state_type = lists.means != nullptr ? mean->type : square->type,
      .copy_type = DW_FLOAT32,
  };
}

}  // namespace
}  // namespace dw

int32_t dw_read_parameters(const dw_tensor_lists* lists, dw_parameter* parameters) {
  if (lists == nullptr || parameters == nullptr) return 0;
  for (int64_t index = 0; index < lists->count; ++index) {
    dw::prefetch_after(*lists, index);
    const auto row = dw::read_row(*lists, index);
    if (!row) return 0;
    parameters[index] = *row;
  }
  return 1;
}
