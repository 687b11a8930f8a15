"""A valid call of every op function, with sizes that are drawn at random."""

import functools
import random

import torch
from _deepwheel import ops
from _deepwheel.tiled.layouts import Layout

ADAM = (0.1, 0.9, 0.99, 1e-3)  # lr, betas and eps
EPS = 1e-5


class Draw:
    """Makes one case's sizes and tensors. `prepare` sees each tensor that an op must read."""

    def __init__(self, seed, folder, device, prepare):
        choose = random.Random(seed)
        self.batch, self.rows = choose.choice([1, 3]), choose.choice([1, 3, 5, 19])
        self.width, self.inner = choose.choice([3, 7, 17, 33]), choose.choice([5, 9, 31])
        self.file, self.device, self.prepare = folder / "data", device, prepare
        self._generator = torch.Generator("cpu").manual_seed(seed)

    def values(self, *shape):
        """Returns a tensor for the case's own use, or for an argument that is never read."""
        return torch.rand(shape, generator=self._generator, device="cpu").to(self.device) + 0.1

    def floats(self, *shape):
        return self.prepare(self.values(*shape))

    def integers(self, *shape, dtype=torch.uint8, below=100):
        return self.prepare((self.values(*shape) * 1000 % below).to(dtype))

    def x(self, width=None):
        return self.floats(self.batch, self.rows, width or self.width)

    def xs(self, count):
        return [self.x() for _ in range(count)]

    def row(self):
        return self.floats(self.width)

    def norm(self):
        return self.row(), self.row(), EPS

    def up(self):
        return self.floats(self.width, self.inner)

    def down(self):
        return self.floats(self.inner, self.width)


def _adam(count, *, scale=()):
    def call(f, d):
        ops.load("cpu_adam").create_adam(77)
        return f(77, 2, *ADAM, 0.1, True, *d.xs(4), *scale, *d.xs(count - 4))

    return call


def _zenflow_step(f, d):
    """These functions work only together, so each one's call is a whole step."""
    op = ops.load("cpu_adam")
    control = torch.zeros(op.zenflow_adam_ctrl_size(), dtype=torch.uint8, device="cpu")
    op.create_adam(77)
    handle = op.zenflow_adam_create(77, [])
    op.zenflow_adam_register_group(handle, *d.xs(8))
    op.zenflow_adam_ctrl_init(control.data_ptr(), 1)
    op.zenflow_adam_submit(control.data_ptr(), 1, 2, *([each] for each in (*ADAM, 0.1, 1)))
    op.zenflow_adam_ctrl_exit(control.data_ptr())
    op.zenflow_adam_run_worker(handle, control.data_ptr())
    op.zenflow_adam_destroy(handle)
    return op.zenflow_adam_wait(control.data_ptr(), 0)


def _reflow(rule, count, *settings):
    def call(f, d):
        getattr(ops.load(f"reflow_cpu_{rule}"), f"reflow_create_{rule}")(77)
        return f(77, 2, *ADAM, *settings, *d.xs(count), 4.0)

    return call


def _given(*arguments):
    return lambda f, d: f(*arguments)


_NO_ARGUMENTS = _given()

OPTIMIZERS = {
    "cpu_adam": {
        "adam_update adam_rollback": _adam(4),
        "adam_update_copy": _adam(5),
        "adam_update_scaled": _adam(4, scale=[0.5]),
        "adam_update_scaled_copy": _adam(5, scale=[0.5]),
        "create_adam destroy_adam": _given(78),
        "adam_block_numel adam_copy_supported adam_grad_scale_supported": _NO_ARGUMENTS,
        "options": _given(*ADAM, 0.1, True, True),
        "zenflow_adam_ctrl_size": _NO_ARGUMENTS,
        "zenflow_adam_create zenflow_adam_register_group zenflow_adam_run_worker "
        "zenflow_adam_destroy zenflow_adam_ctrl_init zenflow_adam_ctrl_exit "
        "zenflow_adam_submit zenflow_adam_wait": _zenflow_step,
    },
    "cpu_adagrad": {
        "adagrad_update": lambda f, d: f(0, 1, 0.1, EPS, 0.1, *d.xs(3)),
        "adagrad_update_copy": lambda f, d: f(0, 1, 0.1, EPS, 0.1, *d.xs(4)),
        "create_adagrad destroy_adagrad": _given(78),
    },
    "cpu_lion": {
        "lion_update": lambda f, d: f(0, 1, *ADAM, *d.xs(3)),
        "lion_update_copy": lambda f, d: f(0, 1, *ADAM, *d.xs(4)),
        "create_lion destroy_lion": _given(78),
    },
    "reflow_cpu_adam": {
        "reflow_adam_update_params_halfgrad": _reflow("adam", 5, 0.1, True),
        "reflow_adam_update_state_halfgrad": _reflow("adam", 4, 0.1, True),
        "reflow_bf16_accumulate": lambda f, d: f(*d.xs(2)),
        "reflow_create_adam reflow_destroy_adam": _given(78),
        "reflow_adam_memory_fence": _NO_ARGUMENTS,
    },
    "reflow_cpu_lion": {
        "reflow_lion_update_params_halfgrad": _reflow("lion", 4),
        "reflow_lion_update_state_halfgrad": _reflow("lion", 3),
        "reflow_create_lion reflow_destroy_lion": _given(78),
        "reflow_lion_memory_fence": _NO_ARGUMENTS,
    },
    "fused_adam": {
        "multi_tensor_adam": lambda f, d: f(
            1, None, [[d.x(), d.row()] for _ in range(4)], *ADAM, 1, 1, 1, 0.1
        )
    },
    "fused_lion": {
        "multi_tensor_lion": lambda f, d: f(
            1, None, [[d.x(), d.row()] for _ in range(3)], *ADAM[:3], 1, 0.1
        )
    },
    "fused_lamb": {
        "lamb": lambda f, d: f(*d.xs(5), *ADAM[:3], 10, 0.01, EPS, 1, 1, 1, 1, 0.1),
        "options": _given(*ADAM[:3], 10, 0.01, EPS, 1, 1, 1, 0.1),
    },
}


@functools.cache
def _handle(op, kind):
    """One serves all cases, since the system is slow to close a handle that has been used."""
    return getattr(ops.load(op), kind)()


def _transfer(*more, is_read, is_method=True):
    def call(f, d):
        handle = _handle("async_io", "aio_handle")
        d.file.write_bytes(d.values(d.batch, d.rows, d.width).cpu().numpy().tobytes() * is_read)
        f(*[handle] * is_method, d.x(), d.file, *more)
        handle.wait()
        return d.file.read_bytes()

    return call


def _on_a_handle(op, kind, arguments=lambda d: ()):
    return lambda f, d: f(_handle(op, kind), *arguments(d))


def _pinning(op, kind):
    return {
        f"{kind}.new_cpu_locked_tensor": _on_a_handle(op, kind, lambda d: (d.width, d.values(1))),
        f"{kind}.free_cpu_locked_tensor {kind}.is_pinned": _on_a_handle(
            op, kind, lambda d: [d.values(d.width)]
        ),
    }


def _handles(names):
    return " ".join(f"aio_handle.{name}" for name in names.split())


FILES = {
    "async_io": {
        "aio_read": _transfer(4096, 2, False, False, True, is_read=True, is_method=False),
        "aio_write": _transfer(4096, 2, False, False, True, is_read=False, is_method=False),
        _handles("read"): _transfer(False, is_read=True),
        _handles("write"): _transfer(False, is_read=False),
        _handles("pread"): _transfer(False, True, is_read=True),
        _handles("pwrite"): _transfer(False, True, is_read=False),
        _handles("sync_pread async_pread"): _transfer(is_read=True),
        _handles("sync_pwrite async_pwrite"): _transfer(is_read=False),
        _handles(
            "wait get_alignment get_block_size get_queue_depth get_single_submit "
            "get_overlap_events get_intra_op_parallelism get_thread_count"
        ): _on_a_handle("async_io", "aio_handle"),
        **_pinning("async_io", "aio_handle"),
        "deepspeed_memcpy": lambda f, d: f(d.x(), d.x()),
        "crc32": lambda f, d: f(d.integers(d.width)),
        "copy_crc32": lambda f, d: f(d.integers(d.width), d.integers(d.width)),
        "has_fast_crc32": _NO_ARGUMENTS,
    },
    "pin_memory": {
        **_pinning("pin_memory", "pin_handle"),
        "pin_handle.free_cpu_locked_tensor_by_ptr": _on_a_handle(
            "pin_memory", "pin_handle", lambda d: [d.width]
        ),
    },
    "utils": {"cast_to_byte_tensor": lambda f, d: [f(d.x()), f(d.xs(2))]},
    "ragged_ops": {
        "allocate_fast_host_buffer": lambda f, d: f(d.values(d.width)).shape,
        "allocate_view_like": lambda f, d: f(
            [d.width], [2], d.values(1), d.floats(2 * d.width + 1), 4
        ),
        "allocate_view_on": lambda f, d: f(d.values(d.width), d.floats(d.width + 1), 4),
    },
}


def _codes(d, groups=None):
    groups = groups or d.rows
    return d.integers(groups, 2 * d.width, dtype=torch.int8), d.floats(groups, 1)


def _minifloats(d):
    quantize = ops.load("fp_quantizer").quantize
    out = torch.empty(d.rows, 28, dtype=torch.uint8, device=d.device)
    return d.prepare(quantize(out, d.values(d.rows, 24), 24, False, 8, 3))


def _unsigned(per_byte):
    return lambda f, d: f(
        *(d.integers(d.rows, d.width), d.floats(d.rows), d.floats(d.rows)),
        *(d.rows, per_byte * d.width),
    )


QUANTIZERS = {
    "quantizer": {
        "quantize": lambda f, d: f(d.x(), d.rows, 8, 1),
        "dequantize": lambda f, d: f(*_codes(d), d.rows, 4, 0),
        "dequantize_int4_to_half_experimental": _unsigned(2),
        "dequantize_int8_to_half_experimental": _unsigned(1),
        "ds_quantize ds_sr_quantize ds_quantize_asym ds_sr_quantize_asym": lambda f, d: f(
            d.x(), d.rows, 5
        ),
        "swizzle_quant": lambda f, d: f(d.x(), d.batch * d.rows, 8, 0, 1, d.batch, d.rows),
        "loco_swizzle_quant": lambda f, d: f(
            *d.xs(2), 0.5, d.batch * d.rows, 8, 0, 1, d.batch, d.rows
        ),
        "quantized_reduction": lambda f, d: f(*_codes(d, 6), 6, 3, 8, 0, 2),
        "loco_quantized_reduction": lambda f, d: f(
            *_codes(d, 6), d.floats(6, d.width), 0.5, 6, 3, 8, 0, 2
        ),
    },
    "fp_quantizer": {
        "quantize": lambda f, d: f(d.integers(d.rows, 28), d.floats(d.rows, 24), 24, False, 8, 3),
        "dequantize": lambda f, d: f(d.floats(d.rows, 24), _minifloats(d), 24, 3, 4),
        "selective_dequantize": lambda f, d: f(
            *(d.floats(3, 24), _minifloats(d), d.integers(3, dtype=torch.int32, below=d.rows)),
            *(24, 3, 4),
        ),
        "get_scales": lambda f, d: f(d.floats(d.rows), d.rows),
    },
}


def _attend(f, d):
    """Runs a prompt, and then more tokens with the cache of the first call."""
    context = ops.load("transformer_inference").context

    def run(past):
        total = past + d.rows
        mask, alibi = d.floats(d.batch, 1, 1, total), d.floats(d.batch * 3, 1, total)
        positions = d.integers(1, d.rows, dtype=torch.int64)
        settings = (2, True, False, 3, 3, 0.5, True, False, 0, False, 0, 1)
        return f(d.x(9 * d.width), mask, *settings, alibi, 1e4, None, None, positions)

    _, *cache = run(0)
    context.follow(0, [d.prepare(each.clone()) for each in cache])
    return run(d.rows)


def _repeat_cache(f, d):
    context = ops.load("transformer_inference").context
    context.forget()
    context._caches.last[0] = tuple(d.floats(d.batch, 1, d.rows, d.width) for _ in range(2))
    return f(d.batch, 3)


def _scores(d):
    return d.floats(d.batch, 3, d.rows, d.rows), d.floats(d.batch, 1, 1, d.rows)


def _int8(d):
    return d.integers(d.inner, d.width, dtype=torch.int8), d.floats(d.inner)


def _vector_matmul_int8(f, d):
    weight, scales = _int8(d)
    return f(d.x(), weight, False, scales, True, False)


def _fp6_values(d):
    return (d.values(d.inner, 16) * 4).round()


def _fp6_linear(f, d):
    packed = ops.load("inference_core_ops").preprocess_weight(_fp6_values(d))
    tensors = d.floats(d.rows, d.inner), d.floats(d.rows, 16), *map(d.prepare, packed)
    return f(*tensors, d.floats(d.inner), None, d.inner, d.rows, 16, 1)


INFERENCE = {
    "transformer_inference": {
        "bias_add bias_gelu bias_relu": lambda f, d: f(d.x(), d.row()),
        "bias_residual": lambda f, d: f(*d.xs(2), d.row()),
        "gated_activation": lambda f, d: f(d.x(2 * d.width), d.floats(2 * d.width), 4),
        "layer_norm": lambda f, d: f(d.x(), *d.norm()),
        "_layer_norm_residual layer_norm_residual_store_pre_ln_res": lambda f, d: f(
            d.x(), d.row(), d.x(), *d.norm()
        ),
        "rms_norm": lambda f, d: f(d.x(), d.row(), EPS),
        "pre_rms_norm": lambda f, d: f(*d.xs(2), d.row(), EPS),
        "_vector_add": lambda f, d: f(*d.xs(2), 0.5),
        "residual_add_bias": lambda f, d: f(*d.xs(3), d.row(), d.row(), 2, True, True, True),
        "moe_res_matmul": lambda f, d: f(d.x(), d.x(2), d.x()),
        "apply_rotary_pos_emb": lambda f, d: f(*d.xs(2), 2, 3, 1, True, 1e4),
        "dequantize": lambda f, d: f(*_int8(d), d.inner),
        "vector_matmul": lambda f, d: f(d.x(), d.up(), False, None, False, False),
        "vector_matmul_int8": _vector_matmul_int8,
        "linear_layer": lambda f, d: f(d.x(), d.down(), d.floats(d.inner), True, False, 1, True),
        "qkv_gemm": lambda f, d: f(d.x(), *_int8(d), d.floats(d.inner), *d.norm(), 1, 1, 0),
        "rms_qkv_gemm": lambda f, d: f(d.x(), d.up(), None, d.row(), EPS, False, False),
        "mlp_gemm": lambda f, d: f(
            *(*d.xs(2), d.row(), d.up(), d.down(), d.floats(d.inner), *d.norm()),
            *(True, True, None, None, False, 1, False),
        ),
        "rms_mlp_gemm": lambda f, d: f(
            *d.xs(2), d.up(), d.down(), d.row(), EPS, None, None, False, 2, False
        ),
        "fused_gemm_gelu fused_gemm_gelu_int8": lambda f, d: f(
            d.x(), d.up(), None, d.floats(d.inner), d.down(), None, False, False
        ),
        "einsum_sec_sm_ecm": lambda f, d: f(d.x(), d.floats(d.batch, d.inner)),
        "add_padding": lambda f, d: f(*d.xs(3)),
        "pad_transform": lambda f, d: f(*d.xs(3), 1, False),
        "softmax": lambda f, d: f(
            *_scores(d), d.floats(d.batch * 3, 1, d.rows), True, False, False, 0, False, 0.5, 0, 1
        ),
        "softmax_context": _attend,
        "softmax_context_int8": lambda f, d: f(
            *(*d.xs(2), None, d.floats(d.batch, d.rows), d.x(), None),
            *(1, 0.5, False, True, False, 0, False),
        ),
        "repeat_kv_cache": _repeat_cache,
        "allocate_workspace release_workspace retake_workspace reset_cache": _NO_ARGUMENTS,
    },
    "inference_core_ops": {
        "bias_activation": lambda f, d: f(d.x(), d.row(), 2),
        "gated_activation": lambda f, d: f(d.x(), d.x(2 * d.width), d.floats(2 * d.width), 5),
        "layer_norm": lambda f, d: f(*d.xs(2), *d.norm()),
        "rms_norm": lambda f, d: f(*d.xs(2), d.row(), EPS),
        "post_layer_norm": lambda f, d: f(*d.xs(3), *d.norm()),
        "pre_layer_norm": lambda f, d: f(*d.xs(4), *d.norm()),
        "rms_pre_norm": lambda f, d: f(*d.xs(4), d.row(), EPS),
        "blas_linear": lambda f, d: f(d.x(d.inner), d.x(), d.down()),
        "preprocess_weight": lambda f, d: f(d.prepare(_fp6_values(d))),
        "cuda_wf6af16_linear": _fp6_linear,
        "create_handle": _NO_ARGUMENTS,
    },
}


def _image(d):
    return d.floats(d.batch, d.width, d.rows, 3)


def _tokens(d, *outer):
    kept = torch.arange(d.rows, device=d.device).flip(0)[::2]
    return d.prepare(kept.expand(*outer, d.batch, -1).clone())


def _create_layer(f, d):
    return f(77, d.batch, d.width, 1, d.inner, 0, 0, EPS, 1, True, *[False] * 5)


def _layer_weights(make, d):
    width, inner = d.width, d.inner
    shapes = [(3 * width, width), (3 * width,), (width, width), *[(width,)] * 3]
    shapes += [(inner, width), (inner,), (width, inner), *[(width,)] * 3]
    return [make(*shape) for shape in shapes]


def _forward(f, d):
    _create_layer(ops.load("transformer").create_transformer_layer, d)
    return f(77, d.x(), d.floats(d.batch, d.rows), *_layer_weights(d.floats, d), True)[0]


def _backward(f, d):
    op = ops.load("transformer")
    _create_layer(op.create_transformer_layer, d)
    x = d.values(d.batch, d.rows, d.width)
    results = op.forward(77, x, None, *_layer_weights(d.values, d), True)
    return f(77, d.x(), *results, *_layer_weights(d.floats, d))


_LAYER = {"create_transformer_layer": _create_layer, "forward": _forward, "backward": _backward}

LAYERS = {
    "transformer": _LAYER,
    "stochastic_transformer": _LAYER,
    "spatial_inference": {
        "nhwc_bias_add": lambda f, d: f(_image(d), d.row()),
        "nhwc_bias_add_add": lambda f, d: f(_image(d), d.row(), _image(d)),
        "nhwc_bias_add_bias_add": lambda f, d: f(_image(d), d.row(), _image(d), d.row()),
    },
    "random_ltd": {
        "token_sort_": lambda f, d: f(_tokens(d, 3), d.rows),
        "token_gather": lambda f, d: f(d.x(), _tokens(d), True),
        "token_scatter_": lambda f, d: f(
            d.x(), d.floats(d.batch, (d.rows + 1) // 2, d.width), _tokens(d), True
        ),
        "mask_gather_gpt": lambda f, d: f(d.floats(d.batch, 1, d.rows, d.rows), d.rows // 2),
        "mask_gather_bert": lambda f, d: f(d.floats(d.batch, 1, d.rows, d.rows), _tokens(d, 3)),
    },
}


def _evoformer(d):
    """Returns a maker of tensors like Q, and one of both biases."""
    shape, length = (1, d.batch, d.rows, 2, d.inner), d.rows
    biases = (1, d.batch, 1, 1, length), (1, 1, 2, length, length)
    return lambda n: [d.floats(*shape) for _ in range(n)], lambda: [d.floats(*s) for s in biases]


def _evoformer_forward(f, d):
    like_q, biases = _evoformer(d)
    return f(*like_q(3), *biases(), *like_q(1), d.values(0))


def _evoformer_backward(f, d):
    like_q, biases = _evoformer(d)
    return f(*like_q(4), *d.values(3, 0), *biases(), *like_q(3), *biases())


def _sparse_biases(f, d):
    like, layout = d.values(d.batch, 1), Layout(torch.ones(2, 2, 2).tril(), 3)
    return f(layout, like, d.floats(2, 6, 6), d.floats(d.batch, 6), d.floats(6, 6), "add", "mul")


ATTENTION = {
    "evoformer_attn": {"attention": _evoformer_forward, "attention_bwd": _evoformer_backward},
    "sparse_attn": {
        "biases_of": _sparse_biases,
        "attention": lambda f, d: f(
            Layout(torch.ones(2, 2, 2).tril(), 3),
            *(d.floats(d.batch, 2, 6, d.inner) for _ in range(3)),
            [],
        ),
    },
}

# By op, and then by function. A name here also stands for itself with any dtype's suffix.
CALLS = {
    op: {name: call for names, call in calls.items() for name in names.split()}
    for part in (OPTIMIZERS, FILES, QUANTIZERS, INFERENCE, LAYERS, ATTENTION)
    for op, calls in part.items()
}
