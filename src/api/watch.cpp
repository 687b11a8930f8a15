// Looks at a model's Python objects before each token, several times faster than Python can.
#include <algorithm>
#include <span>

#include "api/dlpack.h"
#include "deepwheel_inference.h"

namespace {

bool has_its_value(const dw_entries& python, const dw_entry& entry) {
  auto place = static_cast<intptr_t>(entry.place);
  void* key = nullptr;
  void* value = nullptr;
  const bool is_there = python.get_next(entry.dict, &place, &key, &value) != 0 && key == entry.key;
  return (is_there ? value : python.get_item(entry.dict, entry.key)) == entry.value;
}

}  // namespace

int32_t dw_entries_hold(const dw_entries* entries) {
  if (entries == nullptr) return 0;
  const std::span all(entries->entries, static_cast<size_t>(entries->count));
  const bool all_hold = std::ranges::all_of(all, [&](const dw_entry& entry) {
    if (entry.dict != nullptr && !has_its_value(*entries, entry)) return false;
    return entry.size < 0 || entries->get_size(entry.value) == entry.size;
  });
  return all_hold ? 1 : 0;
}

int32_t dw_locate_tensors(const dw_tensor_list* list, dw_location* locations) {
  if (list == nullptr || locations == nullptr) return 0;
  const auto& api = *static_cast<const dw::dlpack::ExchangeApi*>(list->dlpack_exchange_api);
  for (int64_t index = 0; index < list->count; ++index) {
    void* object = list->get_item(list->tensors, index);
    dw::dlpack::Tensor view{};
    if (object == nullptr || api.view_from_python == nullptr) return 0;
    if (api.view_from_python(object, &view) != 0) return 0;
    dw_location& location = locations[index];
    location = {.address = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset,
                .type = (view.dimensions << 16) | (view.type_code << 8) | view.type_bits};
    for (int32_t axis = 0; axis < std::min(view.dimensions, 2); ++axis) {
      location.shape[axis] = view.shape[axis];
      location.strides[axis] = view.strides == nullptr ? 0 : view.strides[axis];
    }
  }
  return 1;
}
