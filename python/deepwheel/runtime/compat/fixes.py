"""Every change that the hook makes to DeepSpeed. Each function's docstring says what it repairs."""

from __future__ import annotations

from dataclasses import dataclass

_ADAM, _LION = "deepspeed.ops.adam", "deepspeed.ops.lion"
_CPU_ADAM, _CPU_LION = f"{_ADAM}.cpu_adam", f"{_LION}.cpu_lion"
_CPU_ADAGRAD = "deepspeed.ops.adagrad.cpu_adagrad"
_REFLOW = "deepspeed.runtime.reflow.reflow_cpu"
_BUILDERS = "deepspeed.ops.op_builder"
_FP_QUANTIZE = ("deepspeed.ops.fp_quantizer.quantize",)
_QUANTIZED = ("deepspeed.linear.quantization",)
_LORA = ("deepspeed.linear.optimized_linear",)
_ENGINE = ("deepspeed.runtime.engine",)
_FAST_WRITER = ("deepspeed.io.fast_file_writer",)
_SWAP = "deepspeed.runtime.swap_tensor"
_SWAPPERS = (
    "utils",
    "async_swapper",
    "optimizer_utils",
    "partitioned_optimizer_swapper",
    "partitioned_param_swapper",
)


@dataclass(frozen=True)
class Fix:
    name: str
    function: str  # file.function in this package; imported only when it is needed
    modules: tuple[str, ...]
    releases: str = ""  # a version specifier; empty for all
    # Runs on the empty module, and may return a function to call once the module has run.
    before_import: bool = False


FIXES = (
    Fix("builders", "builders.supply_ops", (f"{_BUILDERS}.builder",)),
    Fix("cpu-builders", "builders.offer_on_cpu", ("deepspeed.accelerator.cpu_accelerator",)),
    Fix("op-list", "report.list_ops", (f"{_BUILDERS}.all_ops",)),
    Fix("installed-ops", "report.mark_installed", ("deepspeed.git_version_info",)),
    Fix("report", "report.drop_compiler_checks", ("deepspeed.env_report",)),
    Fix(
        "no-cpuinfo",
        "probes.skip_cpuinfo",
        (_CPU_ADAM, _CPU_LION, f"{_REFLOW}_adam", f"{_REFLOW}_lion"),
        before_import=True,
    ),
    Fix(
        "no-df",
        "probes.skip_df",
        ("deepspeed.ops.transformer.inference.triton.matmul_ext",),
        before_import=True,
    ),
    Fix("quiet-cpu", "probes.accept_no_gpu", ("deepspeed.accelerator.real_accelerator",)),
    Fix("pascal-fp16", "gpus.allow_pascal_fp16", ("deepspeed.accelerator.cuda_accelerator",)),
    Fix("cpu-fp16", "inference.allow_cpu_fp16", ("deepspeed.accelerator.cpu_accelerator",)),
    Fix("injection", "inference.inject_our_layers", ("deepspeed.inference.engine",)),
    Fix(
        "layer-cache",
        "inference.follow_the_cache",
        ("deepspeed.model_implementations.transformers.ds_transformer",),
    ),
    Fix("cpu-adam-step", "steps.cpu_adam", (_CPU_ADAM,)),
    Fix("cpu-adagrad-step", "steps.cpu_adagrad", (_CPU_ADAGRAD,)),
    Fix("cpu-lion-step", "steps.cpu_lion", (_CPU_LION,)),
    Fix("fused-adam-step", "steps.fused_adam", (f"{_ADAM}.fused_adam",)),
    Fix("fused-lion-step", "steps.fused_lion", (f"{_LION}.fused_lion",)),
    Fix("fused-lamb-step", "steps.fused_lamb", ("deepspeed.ops.lamb.fused_lamb",)),
    Fix("fused-adam-counts", "checkpoints.recover_step_counts", (f"{_ADAM}.fused_adam",)),
    Fix("fp-no-zero", "linear.fp_quantize.drop_zero", _FP_QUANTIZE, releases="<0.20"),
    Fix("fp-quantize", "linear.fp_quantize.accept_any_tensor", _FP_QUANTIZE),
    Fix("fp-move", "linear.fp_quantize.move_only_tensors", _FP_QUANTIZE),
    Fix(
        "fp8-matmul",
        "linear.fp_quantize.multiply_natively",
        ("deepspeed.ops.fp_quantizer.fp8_gemm",),
    ),
    Fix("quantized-anywhere", "linear.parameters.quantize_anywhere", _QUANTIZED),
    Fix("quantized-copy", "linear.parameters.copy_whole", _QUANTIZED),
    Fix("quantized-linear", "linear.layers.multiply_packed", _QUANTIZED),
    Fix("quantized-load", "linear.loading.load_any_weight", _LORA),
    Fix("lora-bias", "linear.layers.accept_any_layer", _LORA),
    Fix("lora-forward", "linear.layers.gather_packed", _LORA),
    Fix("lora-offload", "linear.engine.offload_any_base", _ENGINE),
    Fix("zero-dtype", "linear.engine.put_floats_first", _ENGINE),
    Fix("lora-checkpoint", "linear.engine.save_every_shard", _ENGINE),
    Fix(
        "linear-init", "linear.context.convert_after_loading", ("deepspeed.linear.context_manager",)
    ),
    Fix(
        "swap-buffers",
        "disk.lock_buffers",
        tuple(f"{_SWAP}.{name}" for name in _SWAPPERS),
        releases="<0.19.5",
    ),
    Fix(
        "swap-dtype",
        "disk.keep_parameter_dtype",
        (f"{_SWAP}.partitioned_param_swapper",),
        releases="<0.20.3",
    ),
    Fix(
        "register-once",
        "disk.register_once",
        ("deepspeed.accelerator.cuda_accelerator",),
        releases=">=0.20.3",
    ),
    Fix(
        "writer-buffer",
        "disk.lock_writer_buffer",
        ("deepspeed.runtime.model_checkpointing.writer_factory",),
    ),
    Fix("writer-open", "disk.write_anywhere", _FAST_WRITER),
    Fix("writer-close", "disk.close_when_done", _FAST_WRITER, releases="<0.19.5"),
    Fix("writer-launcher", "disk.count_machines", ("deepspeed.runtime.model_checkpointing.utils",)),
    Fix(
        "writer-load",
        "disk.load_as_the_default_does",
        tuple(
            f"deepspeed.runtime.checkpoint_engine.{name}_checkpoint_engine"
            for name in ("fast", "decoupled")
        ),
    ),
    Fix("swap-asserts", "disk.need_asserts", (f"{_SWAP}.utils", "deepspeed.io.base_io_buffer")),
    Fix("swap-save", "swapped_checkpoints.save_live_files", _ENGINE),
    Fix("swap-resume", "swapped_checkpoints.resume_whole", _ENGINE),
    Fix("io-engines", "ds_io.repair_engines", ("deepspeed.nvme.io_engine",)),
    Fix("no-dd", "ds_io.skip_dd", ("deepspeed.nvme.test_ds_aio_utils",)),
    Fix("drive-letters", "ds_io.allow_drive_letters", ("deepspeed.nvme.ds_aio_args",)),
    Fix(
        "fp32-state",
        "checkpoints.keep_fp32_state",
        (_CPU_ADAM, _CPU_ADAGRAD, _CPU_LION),
        releases="<0.20.3",
    ),
    Fix(
        "jit-script",
        "newer_torch.lend_jit_script",
        (
            "deepspeed.moe.sharded_moe",
            "deepspeed.runtime.zero.mics_utils",
            "deepspeed.sequence.fpdt_layer",
        ),
        releases="<0.18",
        before_import=True,
    ),
    Fix("safe-del", "lifetime.guard_del", (_CPU_ADAM, _CPU_ADAGRAD, _CPU_LION), releases="<0.20.3"),
)
