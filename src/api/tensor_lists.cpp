// dw_read_parameters: reads Python lists of tensors through DLPack.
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
  void* data = view.data == nullptr ? nullptr : static_cast<char*>(view.data) + view.byte_offset;
  return DenseArray{.data = data, .size = *size, .type = *type};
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
    const auto row = dw::read_row(*lists, index);
    if (!row) return 0;
    parameters[index] = *row;
  }
  return 1;
}
