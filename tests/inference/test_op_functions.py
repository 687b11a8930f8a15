"""Each function of transformer_inference against float64."""

import importlib
import pkgutil
from itertools import product

import pytest
import torch
from deepspeed.ops.op_builder import InferenceBuilder
from deepspeed.ops.transformer.inference import op_binding
from torch.nn import functional

OP = InferenceBuilder().load()
ABSENT = torch.full((1,), torch.nan, device="cpu")
SUFFIXES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
GELU, RELU, GATED_GELU, GATED_SILU = 1, 2, 3, 4
EPS = 1e-3


@pytest.fixture(params=SUFFIXES, ids=str)
def dtype(request):
    return request.param


def typed(name, dtype):
    return getattr(OP, f"{name}_{SUFFIXES[dtype]}")


def random(dtype, *shapes, spread=1.0):
    """Each tensor, and each in float64."""
    tensors = [(spread * torch.randn(shape)).to(dtype) for shape in shapes]
    return tensors, [each.double() for each in tensors]


def check(actual, expected, dtype, roundings=1):
    assert actual.dtype == dtype
    bound = roundings * max(torch.finfo(dtype).eps, 2e-6)
    scale = max(expected.abs().max().item(), 1) if expected.numel() else 1
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=bound * scale)


def gelu(x):
    return functional.gelu(x, approximate="tanh")


def norm(x, gain, shift):
    return functional.layer_norm(x, x.shape[-1:], gain, shift, EPS)


def rms(x, gain):
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * gain


def gated(x, function):
    linear, gate = x.chunk(2, -1)
    return linear * function(gate)


@pytest.mark.parametrize("width", [1, 31, 32, 66, 1031])
def test_biases_activations_and_norms(dtype, width, place):
    shapes = [(2, 2, width)] * 2 + [(width,)] * 3
    (x, r, b, g, s), (x64, r64, b64, g64, s64) = random(dtype, *shapes, spread=3)
    for name, function in (
        ("bias_add", lambda y: y),
        ("bias_gelu", gelu),
        ("bias_relu", torch.relu),
    ):
        given = x.clone()
        assert typed(name, dtype)(given, b) is given
        check(given, function(x64 + b64), dtype)
    check(typed("bias_residual", dtype)(x.clone(), r, b), x64 + r64 + b64, dtype)
    check(OP._vector_add(x.clone(), r, 0.25), 0.25 * x64 + r64, dtype)
    check(OP.layer_norm(x, g, s, EPS), norm(x64, g64, s64), dtype)
    check(OP._layer_norm_residual(x, b, r, g, s, EPS), norm(x64 + b64 + r64, g64, s64), dtype)
    normed, total = OP.layer_norm_residual_store_pre_ln_res(x, b, r, g, s, EPS)
    check(normed, norm(x64 + b64 + r64, g64, s64), dtype)
    check(total, x64 + b64 + r64, dtype)
    check(OP.rms_norm(x[0], g, EPS), rms(x64[0], g64), dtype)
    normed, total = OP.pre_rms_norm(x, r, g, EPS)
    check(normed, rms(x64 + r64, g64), dtype)
    check(total, x64 + r64, dtype)
    both = torch.cat([g, s])[None, :, None]
    check(OP.moe_res_matmul(r, both, x.clone()), r64 * g64 + x64 * s64, dtype)


def test_gates_and_experts(dtype, place):
    (x, b, r, c), (x64, b64, r64, c64) = random(dtype, (2, 3, 70), (70,), (2, 3, 70), (2, 3, 2))
    check(OP.gated_activation(x, b, GATED_GELU), gated(x64 + b64, functional.gelu), dtype)
    check(OP.gated_activation(x, b, GATED_SILU), gated(x64 + b64, functional.silu), dtype)
    check(OP.moe_res_matmul(r, c, x.clone()), r64 * c64[..., :1] + x64 * c64[..., 1:], dtype)
    check(typed("bias_residual", dtype)(x.clone(), r, ABSENT), x64 + r64, dtype)


def test_extreme_values(place):
    x = torch.tensor([[-1e30, -200, -20, 0, 20, 200, 1e30, torch.inf, torch.nan]])
    for name, function in (("bias_gelu", gelu), ("bias_relu", torch.relu)):
        actual = typed(name, torch.float32)(x.clone(), torch.zeros(9))
        torch.testing.assert_close(actual, function(x.double()).float(), equal_nan=True)
    far = 1e4 + torch.randn(2, 64)
    check(
        OP.layer_norm(far, torch.ones(64), torch.zeros(64), EPS),
        norm(far.double(), None, None),
        torch.float32,
        500,
    )


def test_views_and_overlaps(place):
    base = torch.randn(4, 2, 3, 5, 12)
    expected, bias = base.clone(), torch.randn(12)[::2]
    expected[..., ::2] += bias
    OP.bias_add_fp32(base[..., ::2], bias)
    torch.testing.assert_close(base, expected)
    rows = base.view(-1, 12)
    expected = rows[1:] + rows[:-1]
    torch.testing.assert_close(OP._vector_add(rows[1:], rows[:-1], 1.0), expected)
    assert OP.bias_add_fp32(torch.empty(0, 3, 6), bias).shape == (0, 3, 6)


@pytest.mark.parametrize(
    ("after", "pre_ln", "add_bias"), [(1, 1, 1), (1, 0, 1), (0, 1, 1), (0, 1, 0)]
)
def test_residual_add_bias(dtype, after, pre_ln, add_bias, place):
    tensors, (h, r, a, ab, fb) = random(dtype, *[(1, 3, 40)] * 3, (40,), (40,))
    ranks = 2 if pre_ln else 1
    typed("residual_add_bias", dtype)(*tensors, ranks, after, add_bias, pre_ln)
    if after:
        expected = (r + a + ab + fb) / 2 + h if pre_ln else r + h + fb
    else:
        expected = h + a + (r + fb + ab * add_bias) / 2
    check(tensors[1], expected, dtype)


def weights(layout, dtype, inputs, outputs):
    """As the op takes them, their scales, and their values as [inputs, outputs]."""
    if layout == "int8":
        codes, scales = torch.randint(-128, 128, (outputs, inputs)).char(), torch.rand(2, 3) / 300
        exact = codes.double().view(2, -1) * scales.flatten()[:2, None]
        return codes, scales, exact.view(outputs, inputs).T
    matrix = (torch.randn(inputs, outputs) / inputs**0.5).to(dtype)
    return matrix.T.contiguous() if layout == "transposed" else matrix, ABSENT, matrix.double()


@pytest.mark.parametrize("layout", ["plain", "transposed", "int8"])
@pytest.mark.parametrize(("rows", "width"), [(1, 36), (5, 13), (50, 8)])
def test_matmuls(dtype, layout, rows, width, place):
    shapes = [(1, rows, width)] * 2 + [(width,)] * 3 + [(22,)]
    (x, r, ib, g, s, b), (x64, r64, ib64, g64, s64, b64) = random(dtype, *shapes)
    (up, us, up64), (down, ds, down64) = (
        weights(layout, dtype, width, 22),
        weights(layout, dtype, 22, 6),
    )
    half, hs, half64 = weights(layout, dtype, 11, 6)
    int8, transposed = layout == "int8", layout == "transposed"

    # For int8 weights a CPU rounds the input to 2^-16 of its largest value, which float32 shows.
    roundings = 4 * (2**-16 / 2e-6 if int8 and x.is_cpu and dtype == torch.float32 else 1)

    def agree(actual, *expected):
        for pair in zip([actual] if torch.is_tensor(actual) else actual, expected):
            check(*pair, dtype, roundings)

    agree(typed("vector_matmul", dtype)(x, up, False, us, int8, transposed), x64 @ up64)
    n = norm(x64, g64, s64)
    agree(
        typed("qkv_gemm", dtype)(x, up, us, b, g, s, EPS, True, int8, transposed), n @ up64 + b64, n
    )
    agree(
        typed("qkv_gemm", dtype)(x, up, us, ABSENT, g, s, EPS, False, int8, transposed), n @ up64, n
    )
    n = rms(x64, g64)
    agree(typed("rms_qkv_gemm", dtype)(x, up, us, g, EPS, int8, transposed), n @ up64, n)
    agree(
        typed("fused_gemm_gelu", dtype)(x, up, us, b, down, ds, int8, transposed),
        gelu(x64 @ up64 + b64) @ down64,
    )
    for after, kind, function in ((True, GELU, gelu), (False, RELU, torch.relu)):
        n = norm(x64 + r64 + ib64 if after else r64, g64, s64)
        result = typed("mlp_gemm", dtype)(
            x, r, ib, up, down, b, g, s, EPS, True, after, us, ds, int8, kind, transposed
        )
        agree(result, function(n @ up64 + b64) @ down64, n)
    result = typed("rms_mlp_gemm", dtype)(
        x, r, up, half, g, EPS, us, hs, int8, GATED_SILU, transposed
    )
    agree(result, gated(rms(x64 + r64, g64) @ up64, functional.silu) @ half64, x64 + r64)
    if int8:
        agree(typed("dequantize", dtype)(up, us, 2), up64.T)
    else:
        agree(
            typed("linear_layer", dtype)(x, up, b, True, False, 1, transposed, 0), x64 @ up64 + b64
        )


def test_the_layouts_for_diffusion_and_experts():
    x, weight = torch.randn(2, 5, 80), torch.randn(80, 240)
    heads = (x @ weight).view(2, 5, 3, 2, 40).permute(2, 0, 3, 1, 4)
    split = OP.linear_layer_fp32(x, weight, ABSENT, False, True, 2, False, 0)
    torch.testing.assert_close(split, functional.pad(heads, (0, 24)))
    flat = (x @ weight).chunk(3, -1)
    torch.testing.assert_close(OP.pad_transform_fp16(*flat, 2, False), list(heads))
    expected = [split[0], *functional.pad(split[1:], (0, 0, 0, 123))]
    torch.testing.assert_close(OP.pad_transform_fp16(*flat, 2, True), expected)
    torch.testing.assert_close(OP.add_padding_fp32(*heads), expected)
    q, w = torch.randn(7, 3, 4), torch.randn(7, 5)
    torch.testing.assert_close(OP.einsum_sec_sm_ecm_fp32(q, w), torch.einsum("sec,sm->ecm", q, w))


def allowed(length, total, window=None):
    keep = torch.ones(length, total).bool().tril(total - length)
    return keep if window is None else keep.triu(total - length - window + 1)


@pytest.mark.parametrize("mask_shape", [None, (2, 37), (2, 1, 1, 37), (2, 1, 3, 37)], ids=str)
def test_softmax(dtype, mask_shape, place):
    (x, alibi, mask), (x64, alibi64, mask64) = random(
        dtype, (2, 2, 3, 37), (8, 1, 37), mask_shape or (1,)
    )
    total = 0.5 * x64 + (mask64.view(2, 1, -1, 37) if mask_shape else 0)
    softmax = typed("softmax", dtype)
    check(
        softmax(x.clone(), mask, ABSENT, False, False, False, 1, False, 0.5, 0, 1),
        total.softmax(-1),
        dtype,
    )
    total = (total + alibi64.view(2, 4, 1, 37)[:, 2:]).masked_fill(~allowed(3, 37, 5), -torch.inf)
    check(softmax(x, mask, alibi, True, False, True, 5, False, 0.5, 2, 2), total.softmax(-1), dtype)


def rotated(x, width, by_halves):
    """As complex numbers. `x` is [batch, heads, tokens, size]."""
    order = torch.arange(width).view(2, -1).T if by_halves else torch.arange(width).view(-1, 2)
    angles = torch.arange(x.shape[2])[:, None] * 100.0 ** (
        -torch.arange(0, width, 2).double() / width
    )
    result = x.clone()
    turned = torch.view_as_complex(x[..., order].contiguous()) * torch.exp(1j * angles)
    result[..., order] = torch.view_as_real(turned)
    return result


@pytest.mark.parametrize("by_halves", [True, False])
def test_rotary_positions(dtype, by_halves, place):
    (q, k), exact = random(dtype, (2, 5, 24), (2, 5, 24))
    for actual, x in zip(
        OP.apply_rotary_pos_emb(q[:, 2:], k[:, 2:], 8, 2, 2, by_halves, 100.0), exact
    ):
        expected = rotated(x.view(2, 5, 2, 12).transpose(1, 2), 8, by_halves)
        check(actual, expected.transpose(1, 2).flatten(2)[:, 2:], dtype)


def attend(qkv, mask=ABSENT, rotary=-1, keys=-1, window=None, alibi=ABSENT, layer=0):
    settings = (4, keys, 0.5, True, window is not None, window or 1, False, layer, 2, alibi, 100.0)
    return typed("softmax_context", qkv.dtype)(qkv, mask, rotary, True, False, *settings)


@pytest.mark.parametrize(
    ("size", "settings"),
    [(8, {}), (7, {"keys": 2, "window": 9}), (12, {"rotary": 8, "keys": 1}), (260, {"rotary": 4})],
    ids=str,
)
def test_softmax_context(dtype, size, settings, place):
    keys, length = settings.get("keys", 4), 270 if size == 8 else 40
    shapes = (2, length, (4 + 2 * keys) * size), (2, 1, 1, length), (8, 1, length)
    (qkv, mask, alibi), (exact, mask64, alibi64) = random(dtype, *shapes, spread=0.5)
    q, k, v = exact.view(2, length, -1, size).transpose(1, 2).split([4, keys, keys], 1)
    if "rotary" in settings:
        q, k = rotated(q, settings["rotary"], True), rotated(k, settings["rotary"], True)
    scores = 0.25 * q @ k.repeat_interleave(4 // keys, 1).mT + mask64 + alibi64.view(2, 4, 1, -1)
    scores = scores.masked_fill(~allowed(length, length, settings.get("window")), -torch.inf)
    expected = (scores.softmax(-1) @ v.repeat_interleave(4 // keys, 1)).transpose(1, 2).flatten(2)

    ends = [0, 3, length - 4, length - 3, length - 1, length]
    for start, end in zip(ends, ends[1:]):
        context, *cache = attend(
            qkv[:, start:end], mask[..., :end], alibi=alibi[..., :end], **settings
        )
        check(context, expected[:, start:end], dtype, 4)
    check(torch.stack(cache), torch.stack([k, v]), dtype, 2)


@pytest.mark.by_release
@pytest.mark.by_system
def test_the_ops_own_cache(place):
    qkv = torch.randn(1, 4, 48)
    OP.allocate_workspace_fp32(16, 4, 3, 1, 2, 1, False, 0, 2, 1)
    whole, keys, _ = attend(qkv)
    attend(qkv[:, :3])
    attend(qkv.flip(1), layer=1)
    with pytest.raises(
        ValueError, match=r"cache that these tokens continue has shape \(1, 4, 3, 4\)"
    ):
        attend(qkv[:, 3:].repeat(2, 1, 1))
    assert torch.equal(OP.repeat_kv_cache_fp32(1, 2)[0], keys[:, :, :3].repeat(2, 1, 1, 1))
    torch.testing.assert_close(attend(qkv[:, 3:].repeat(2, 1, 1))[0], whole[:, 3:].repeat(2, 1, 1))
    OP.reset_cache()
    assert attend(qkv[:, :1])[1].shape == (1, 4, 1, 4)


def test_attention_without_a_cache(place):
    q, k, v = torch.randn(3, 2, 4, 5, 6)
    flat = [each.reshape(2, 5, 24) for each in (q, k.mT, v)]
    result = OP.softmax_context_int8(
        *flat[:2], ABSENT, ABSENT, flat[2], ABSENT, 4, 0.3, False, True, False, 1, True
    )
    torch.testing.assert_close(
        result[0], functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
    )


@pytest.mark.by_release
@pytest.mark.by_system
def test_deepspeed_finds_every_function_that_it_looks_for():
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig
    from deepspeed.utils.types import NormType

    for module in pkgutil.iter_modules(op_binding.__path__):
        importlib.import_module(f"{op_binding.__name__}.{module.name}")
    kinds = op_binding.base.BaseOp.__subclasses__()
    assert len(kinds) >= 8
    for kind, dtype, norm_type in product(
        kinds, [*SUFFIXES, torch.int8], (NormType.LayerNorm, NormType.RMSNorm)
    ):
        bound = kind(DeepSpeedInferenceConfig(dtype=dtype, norm_type=norm_type))
        functions = [each for each in vars(bound).values() if callable(each)]
        assert functions
        assert [each for each in functions if "fallback" in getattr(each, "__name__", "")] == []


X, V = torch.zeros(1, 2, 8, device="cpu"), torch.zeros(8, device="cpu")
W = torch.zeros(8, 6, device="cpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: OP.bias_add_fp32(X, V[:7]), r"bias has shape \(7,\), but must have \(8,\)"),
        (lambda: OP.bias_add_fp32(X.double(), V), "input is torch.float64"),
        (lambda: OP.bias_add_fp32(X, None), "bias must be a tensor"),
        (lambda: OP.bias_add_fp32(X, V.to("meta")), "bias is on the meta device"),
        (lambda: OP.bias_add_fp32(V.expand(3, 8), V), "expanded view"),
        (lambda: OP.layer_norm(X, V, V, -1.0), "eps is -1"),
        (lambda: OP.layer_norm(X, V, None, 0.1), "beta must be a tensor"),
        (lambda: OP.pre_rms_norm(X, X[:, :1], V, 0.1), r"residual has shape \(1, 1, 8\)"),
        (lambda: OP.gated_activation(X[..., :7], V[:7], GATED_GELU), "even width"),
        (lambda: OP.gated_activation(X, V, RELU), "GATED_GELU or GATED_SILU"),
        (lambda: OP.vector_matmul_fp32(X, W, False, ABSENT, False, True), "takes 6 values"),
        (lambda: OP.vector_matmul_fp32(X, W, False, V, True, True), "must be an int8 matrix"),
        (lambda: OP.dequantize_fp16(W.char(), V, 3), "3 groups do not fit 8 rows"),
        (lambda: OP.apply_rotary_pos_emb(X, X, 6, 0, 2, True, 1e4), "rotary_dim is 6"),
        (lambda: attend(X), r"must be \[batch, tokens, 12 heads \* size\]"),
        (lambda: attend(X, V[None, :5], keys=2), r"attn_mask has shape \(1, 1, 1, 5\)"),
        (lambda: attend(X, keys=2, alibi=W), "alibi has shape"),
        (lambda: OP.add_padding_fp32(*torch.zeros(3, 1, 1, 129, 8)), "up to 128 keys"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    OP.reset_cache()
    with pytest.raises((ValueError, TypeError), match=message):
        call()
