"""DeepSpeed's pin_memory op, which allocates page-locked host memory.

All handles, including async_io's, share one list of allocations.
"""

from __future__ import annotations

from torch import Tensor

from ..native.files import locked


class pin_handle:
    def new_cpu_locked_tensor(self, num_elem: int, example_tensor: Tensor) -> Tensor:
        return locked.zeros(num_elem, example_tensor.dtype)

    def free_cpu_locked_tensor(self, locked_tensor: Tensor) -> bool:
        return locked.unlock(locked_tensor.data_ptr())

    def free_cpu_locked_tensor_by_ptr(self, address: int) -> bool:
        return locked.unlock(address)

    def is_pinned(self, buffer: Tensor) -> bool:
        return locked.is_pinned(buffer)
