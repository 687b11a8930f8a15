"""The structs and constants of the headers in include/. Needs no torch.

tests/platforms/test_abi.py checks every offset, size and value here against the compiler's.
"""

from __future__ import annotations

import ctypes
import enum
import struct
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

ABI_VERSION = 12
CPU = -1  # in place of a GPU's ordinal
MAX_HEAD_SIZE = 256
NO_BUFFER = -1

# Formats of weights besides those of Dtype, and what a group of integers is a multiple of
INT4 = 5
MINIFLOATS = 6
GROUP_UNIT = 32

# Flags of an optimizer's options
BIAS_CORRECTION = 1
DECOUPLED_DECAY = 2
EPS_INSIDE_ROOT = 4
STOCHASTIC = 8
COPY_ONLY = 16

# A block of Adam's moments in 8 bits
BLOCK_BYTES = 520
BLOCK_VALUES = 256

# Flags of integer codes
ASYMMETRIC = 1
UNSIGNED = 2


class Status(enum.IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    OUT_OF_MEMORY = 2
    FAILED = 3


class Dtype(enum.IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    BOOL = 4


class Isa(enum.IntEnum):
    ISA_SSE2 = 1
    ISA_AVX2 = 2
    ISA_AVX512 = 3
    ISA_NEON = 4


class Threads(enum.IntEnum):
    """Whose threads run a CPU kernel."""

    OWN_POOL = 0
    OPENMP_GNU = 1
    OPENMP_INTEL = 2


class Rule(enum.IntEnum):
    """An optimizer's update rule."""

    ADAM = 0
    ADAM_ROLLBACK = 1
    ADAGRAD = 2
    LION = 3
    LAMB = 4

    @property
    def moments(self) -> tuple[str, ...]:
        """The state that the rule reads and writes, by DeepSpeed's names."""
        if self is Rule.ADAGRAD:
            return ("exp_avg_sq",)
        return ("exp_avg",) if self is Rule.LION else ("exp_avg", "exp_avg_sq")


class Function(enum.IntEnum):
    """An activation, a norm or softmax."""

    IDENTITY = 0
    GELU_TANH = 1
    GELU = 2
    RELU = 3
    SILU = 4
    LAYER_NORM = 5
    RMS_NORM = 6
    SOFTMAX = 7


class Role(enum.IntEnum):
    """The sum that a term of dw_map_rows belongs to."""

    INPUT = 0
    GAIN = 1
    SHIFT = 2
    SHIFT_GAIN = 3


class Qkv(enum.IntEnum):
    """The order of the heads in a token's input to attention."""

    QKV_APART = 0
    QKV_BY_HEAD = 1
    QUERIES_ONLY = 2


class StepKind(enum.IntEnum):
    MATMUL = 0
    ATTEND = 1
    ROWS = 2


class TransferState(enum.IntEnum):
    NOT_STARTED = 0
    MOVED = 1
    NOT_OPENED = 2
    NOT_MOVED = 3
    FILE_TOO_SHORT = 4


U8, I32, I64, F64, POINTER = "B", "i", "q", "d", "Q"


class Layout:
    """The byte layout of a C struct. Each field is a `struct` code, or another layout.

    A field that is a struct or an array takes packed bytes. Short ones are padded with zeros, so
    b"" stands for an absent one.
    """

    def __init__(self, name: str, /, **fields: str | Layout) -> None:
        self.name = name
        self.codes: dict[str, str] = {
            field: kind if isinstance(kind, str) else kind.array(1)
            for field, kind in fields.items()
        }
        self._struct = struct.Struct("=" + "".join(self.codes.values()))
        self._in_order = itemgetter(*fields)
        self.size = self._struct.size

    def array(self, count: int) -> str:
        return f"{count * self.size}s"

    def offset_of(self, field: str) -> int:
        before = list(self.codes.values())[: list(self.codes).index(field)]
        return struct.calcsize("=" + "".join(before))

    def pack(self, **fields: object) -> bytes:
        return self._struct.pack(*self._in_order(fields))

    def pack_array(self, **columns: Iterable[object]) -> bytes:
        """Packs an array of the struct, from one iterable for each field."""
        return b"".join(map(self._struct.pack, *self._in_order(columns)))

    def unpack(self, data: bytes) -> dict[str, Any]:
        return dict(zip(self.codes, self._struct.unpack(data)))


# The value of a field that is an array of int64_t.
four_integers = struct.Struct("=4q").pack
_FOUR_INTEGERS = "32s"
three_integers = struct.Struct("=3q").pack
_THREE_INTEGERS = "24s"

EXECUTOR = Layout(
    "dw_executor",
    isa=I32,
    threads=I32,
    thread_source=I32,
    gpu=I32,
    openmp_entry=POINTER,
    stream=POINTER,
)
INFO = Layout(
    "dw_info",
    default_isa=I32,
    usable_isas=I32,
    optimizer_calls=I64,
    inference_calls=I64,
    graph_replays=I64,
    quantizer_calls=I64,
    file_transfers=I64,
    checksum_calls=I64,
)
GPU = Layout("dw_gpu", capability=I32, name="256s", image="16s")

# Optimizers

OPTIONS = Layout(
    "dw_options",
    lr=F64,
    beta1=F64,
    beta2=F64,
    eps=F64,
    weight_decay=F64,
    grad_scale=F64,
    min_trust=F64,
    max_trust=F64,
    flags=I64,
    seed=I64,
    position=I64,
)
PARAMETER = Layout(
    "dw_parameter",
    param=POINTER,
    grad=POINTER,
    mean=POINTER,
    square=POINTER,
    copy=POINTER,
    size=I64,
    step=I64,
    group=I32,
    param_type=U8,
    grad_type=U8,
    state_type=U8,
    copy_type=U8,
)
STEP = Layout(
    "dw_step",
    rule=I64,
    parameters=POINTER,
    parameter_count=I64,
    groups=POINTER,
    group_count=I64,
    trust=POINTER,
    workspace=POINTER,
)
MOMENTS = Layout("dw_moments", blocks=POINTER, mean=POINTER, square=POINTER, size=I64, seed=I64)
STORAGE_API = Layout("dw_storage_api", open=POINTER, bytes=POINTER, offset=POINTER, close=POINTER)
TENSOR_LISTS = Layout(
    "dw_tensor_lists",
    get_item=POINTER,
    dlpack_exchange_api=POINTER,
    storages=STORAGE_API,
    params=POINTER,
    grads=POINTER,
    means=POINTER,
    squares=POINTER,
    steps=POINTER,
    groups=POINTER,
    count=I64,
    gpu=I64,
)

# Row kernels

VALUES = Layout("dw_values", data=POINTER, type=I64)
GRADIENT_SUM = Layout("dw_gradient_sum", sum=VALUES, grad=VALUES, size=I64, adds=I64)
VIEW = Layout("dw_view", values=VALUES, strides=_FOUR_INTEGERS)
TERM = Layout("dw_term", view=VIEW, factor=F64, role=I64)
DROPOUT = Layout("dw_dropout", ratio=F64, seed=I64)
ROWWISE = Layout(
    "dw_rowwise",
    shape=_FOUR_INTEGERS,
    function=I64,
    eps=F64,
    gain_offset=F64,
    output=VIEW,
    input_sum=VIEW,
    terms=POINTER,
    term_count=I64,
    dropout=DROPOUT,
)
BACKWARD = Layout(
    "dw_backward",
    rows=I64,
    width=I64,
    rows_per_task=I64,
    function=I64,
    eps=F64,
    dropout=DROPOUT,
    type=I64,
    gradient=POINTER,
    input=POINTER,
    bias=POINTER,
    gain=POINTER,
    carried=POINTER,
    output=POINTER,
    sums=POINTER,
)

# Decoding

MATRIX = Layout(
    "dw_matrix",
    weights=VALUES,
    scales=VALUES,
    bias=VALUES,
    outputs=I64,
    inputs=I64,
    group_size=I64,
    code_stride=I64,
    scale_stride=I64,
    exponent_bits=I64,
    mantissa_bits=I64,
    has_zero=I64,
)
EXPANSION = Layout("dw_expansion", matrix=MATRIX, output=VALUES)
MATMUL_JOB = Layout("dw_matmul_job", matrix=MATRIX, input=VALUES, output=VALUES, rows=I64)
NORM = Layout("dw_norm", function=I64, eps=F64, gain_offset=F64, gain=VALUES, shift=VALUES)
HEADS = Layout(
    "dw_heads",
    queries=I64,
    keys=I64,
    size=I64,
    scale=F64,
    soft_cap=F64,
    window=I64,
    layout=I64,
    rotates_pairs=I64,
    query_norm=NORM,
    key_norm=NORM,
)
TOKENS = Layout(
    "dw_tokens",
    batch=I64,
    count=I64,
    past=I64,
    is_causal=I64,
    cache_type=I64,
    mask=VIEW,
    rotary_size=I64,
    cos=VIEW,
    sin=VIEW,
    old_strides=_THREE_INTEGERS,
)
KV_CACHE = Layout(
    "dw_kv_cache",
    keys=POINTER,
    values=POINTER,
    capacity=I64,
    old_keys=POINTER,
    old_values=POINTER,
    tokens=I64,
)
ATTENTION = Layout(
    "dw_attention", heads=HEADS, tokens=TOKENS, cache=KV_CACHE, input=VALUES, output=VALUES
)
PROGRAM_STEP = Layout(
    "dw_program_step",
    kind=I64,
    input=I64,
    residual=I64,
    is_output=I64,
    norm=NORM,
    matrices=MATRIX.array(3),
    linear=MATRIX,
    activation=I64,
    heads=HEADS,
)
PROGRAM_SOURCE = Layout("dw_program_source", steps=POINTER, step_count=I64, width=I64)
RUN = Layout(
    "dw_run",
    program=POINTER,
    tokens=POINTER,
    token_count=I64,
    caches=POINTER,
    cache_count=I64,
    input=VALUES,
    outputs=VALUES,
    workspace=POINTER,
    workspace_bytes=I64,
    may_replay=I64,
)
ENTRY = Layout("dw_entry", dict=POINTER, key=POINTER, value=POINTER, size=I64, place=I64)
ENTRIES = Layout(
    "dw_entries", get_item=POINTER, get_next=POINTER, get_size=POINTER, entries=POINTER, count=I64
)
TENSOR_LIST = Layout(
    "dw_tensor_list", get_item=POINTER, dlpack_exchange_api=POINTER, tensors=POINTER, count=I64
)
LOCATION = Layout("dw_location", address=POINTER, type=I64, shape="16s", strides="16s")

# Quantizers

PACKED = Layout(
    "dw_packed",
    codes=POINTER,
    scales=POINTER,
    code_stride=I64,
    scale_stride=I64,
    groups=I64,
    group_size=I64,
    exponent_bits=I64,
    mantissa_bits=I64,
    has_zero=I64,
)
PACKING = Layout("dw_packing", input=VALUES, output=PACKED, seed=I64)
UNPACKING = Layout(
    "dw_unpacking", input=PACKED, output=VALUES, indexes=POINTER, rows=I64, width=I64
)
INTEGERS = Layout(
    "dw_integers",
    codes=POINTER,
    parameters=POINTER,
    groups=I64,
    group_size=I64,
    bits=I64,
    flags=I64,
)
QUANTIZING = Layout("dw_quantizing", values=VALUES, output=INTEGERS, seed=I64)
DEQUANTIZING = Layout("dw_dequantizing", input=INTEGERS, parts=I64, output=VALUES)

# Files and checksums. The library writes to the last three structs, so they are ctypes objects.

FILE_SETTINGS = Layout("dw_file_settings", block_size=I64, queue_depth=I64, threads=I64)
CRC32_JOB = Layout(
    "dw_crc32_job", source=POINTER, destination=POINTER, bytes=I64, crc=I64, is_streaming=I64
)


class Outcome(ctypes.Structure):
    name = "dw_outcome"
    _fields_ = (("state", ctypes.c_int32), ("error", ctypes.c_int32), ("file_size", ctypes.c_int64))


class Transfer(ctypes.Structure):
    name = "dw_transfer"
    _fields_ = (
        ("path", ctypes.c_char_p),
        *((field, ctypes.c_int64) for field in ("handle", "memory", "bytes", "offset", "is_write")),
        ("outcome", Outcome),
    )


class Pages(ctypes.Structure):
    name = "dw_pages"
    _fields_ = (("start", ctypes.c_int64), ("bytes", ctypes.c_int64))
