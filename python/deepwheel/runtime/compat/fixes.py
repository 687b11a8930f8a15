"""Every change that the hook makes to DeepSpeed. Each function's docstring says what it repairs."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Fix:
    name: str
    function: str  # file.function in this package; imported only when it is needed
    inside_deepspeed: str  # the modules that it changes
    # What it needs of them: `name`, or `Class.member`, where * is any class. `deepwheel build`
    # looks for each in their source. With a leading ~, it looks anywhere in DeepSpeed.
    targets: str
    releases: str = ""  # a version specifier; empty for all
    # Runs on the empty module, and may return a function to call once the module has run.
    before_import: bool = False

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(f"deepspeed.{name}" for name in self.inside_deepspeed.split())


_CPU, _CUDA = "accelerator.cpu_accelerator", "accelerator.cuda_accelerator"
_CPU_ADAM, _CPU_LION = "ops.adam.cpu_adam", "ops.lion.cpu_lion"
_CPU_ADAGRAD, _FUSED_ADAM = "ops.adagrad.cpu_adagrad", "ops.adam.fused_adam"
_CPU_OPTIMIZERS = f"{_CPU_ADAM} {_CPU_ADAGRAD} {_CPU_LION}"
_FP_QUANTIZE = "ops.fp_quantizer.quantize"
_QUANTIZED, _LORA = "linear.quantization", "linear.optimized_linear"
_ENGINE, _FAST_WRITER = "runtime.engine", "io.fast_file_writer"
_SWAP = "runtime.swap_tensor"
_HAS_LINEAR, _HAS_WRITER = ">=0.14.5", ">=0.17.1"

# fmt: off
_OPS = (
    Fix("builders", "builders.supply_ops", "ops.op_builder.builder",
        "OpBuilder.load OpBuilder.jit_load OpBuilder.is_compatible"),
    Fix("cpu-builders", "builders.offer_on_cpu", _CPU,
        "CPU_Accelerator.get_op_builder NotImplementedBuilder"),
    Fix("op-list", "report.list_ops", "ops.op_builder.all_ops", "ALL_OPS get_accelerator"),
    Fix("installed-ops", "report.mark_installed", "git_version_info", "installed_ops torch_info"),
    Fix("compatible-ops", "report.mark_compatible", "git_version_info", "compatible_ops",
        "<0.14.1"),
    Fix("report", "report.drop_compiler_checks", "env_report", "nvcc_version op_report"),
    Fix("no-statvfs", "report.skip_statvfs", "env_report", "get_shm_size", "<0.14.5"),
)

_MACHINE = (
    Fix("no-cpuinfo", "probes.skip_cpuinfo",
        f"{_CPU_ADAM} {_CPU_LION} runtime.reflow.reflow_cpu_adam runtime.reflow.reflow_cpu_lion",
        "cpuinfo", before_import=True),
    Fix("no-df", "probes.skip_df", "ops.transformer.inference.triton.matmul_ext",
        "subprocess check_output", ">=0.14.1", before_import=True),
    Fix("triton-cache", "probes.replace_triton_cache",
        "ops.transformer.inference.triton.matmul_ext", "os rename", "<0.16.3"),
    Fix("quiet-cpu", "probes.accept_no_gpu", "accelerator.real_accelerator", "accel_logger",
        ">=0.14.1"),
    Fix("find-cpu", "old_cpu.find_cpu", "accelerator.real_accelerator",
        "get_accelerator ds_accelerator", "<0.14.1"),
    Fix("no-oneccl", "old_cpu.need_no_oneccl", _CPU,
        "oneccl_bindings_for_pytorch _communication_backend_name", "<0.14.1", before_import=True),
    Fix("no-numactl", "old_cpu.count_one_cpu", _CPU, "CPU_Accelerator.device_count", "<0.16"),
    Fix("cpu-stream", "old_cpu.lend_stream", _CPU, "CPU_Accelerator.current_stream", "<0.14.1"),
    Fix("cpu-gradients", "old_cpu.sort_cpu_gradients", _ENGINE, "split_half_float_double_sparse",
        "<0.13"),
    Fix("pascal-fp16", "gpus.allow_pascal_fp16", _CUDA, "CUDA_Accelerator.is_fp16_supported"),
    Fix("cpu-fp16", "inference.allow_cpu_fp16", _CPU,
        "CPU_Accelerator.is_fp16_supported CPU_Accelerator.supported_dtypes"),
    Fix("no-launcher", "ranks.need_no_launcher", "comm.comm",
        "init_distributed auto_mpi_discovery dist_init_required in_aml in_aws_sm"),
    Fix("backend", "ranks.choose_backend", "comm.torch", "TorchBackend.init_process_group"),
    Fix("stop-ranks", "launcher.stop_ranks", "launcher.runner", "main"),
    Fix("utf8-files", "text_files.read_utf8",
        "runtime.config runtime.state_dict_factory runtime.tensor_parallel.init_utils "
        "compression.compress launcher.runner", "open", before_import=True),
)

_LIBRARIES = (
    Fix("jit-script", "libraries.lend_jit_script",
        "moe.sharded_moe runtime.zero.mics_utils sequence.fpdt_layer", "script", "<0.18.6",
        before_import=True),
    Fix("elastic-names", "libraries.lend_elastic_names", "elasticity.elastic_agent",
        "log _get_socket_with_port", "<0.14.4", before_import=True),
    Fix("numpy-bufsize", "libraries.lend_bufsize", "autotuning.scheduler", "BUFSIZE", "<0.14.4",
        before_import=True),
    Fix("zenflow-import", "libraries.lend_dynamo_decorator", "ops.adam.zenflow_torch_adam",
        "_disable_dynamo_if_unsupported", ">=0.17.5,<0.17.6", before_import=True),
    Fix("torch-helpers", "libraries.give_zeros_helpers", "runtime.utils",
        "_get_grad_fn_or_grad_acc", ">=0.18.3", before_import=True),
    Fix("torch-load", "libraries.load_own_classes",
        "runtime.checkpoint_engine.torch_checkpoint_engine inference.engine "
        "module_inject.replace_module checkpoint.deepspeed_checkpoint checkpoint.zero_checkpoint "
        "checkpoint.universal_checkpoint checkpoint.ds_to_universal utils.zero_to_fp32",
        "torch load", "<0.16"),
)

_OPTIMIZERS = (
    Fix("cpu-adam-step", "steps.cpu_adam", _CPU_ADAM, "*.step adam_w_mode fp32_optimizer_states"),
    Fix("cpu-adagrad-step", "steps.cpu_adagrad", _CPU_ADAGRAD, "*.step fp32_optimizer_states"),
    Fix("cpu-lion-step", "steps.cpu_lion", _CPU_LION, "*.step fp32_optimizer_states"),
    Fix("fused-adam-step", "steps.fused_adam", _FUSED_ADAM, "*.step adam_w_mode"),
    Fix("fused-lion-step", "steps.fused_lion", "ops.lion.fused_lion", "*.step"),
    Fix("fused-lamb-step", "steps.fused_lamb", "ops.lamb.fused_lamb",
        "*.step eps_mode lamb_coeffs"),
    Fix("fused-adam-counts", "checkpoints.recover_step_counts", _FUSED_ADAM, "FusedAdam"),
    Fix("fp32-state", "checkpoints.keep_fp32_state", _CPU_OPTIMIZERS, "fp32_optimizer_states",
        "<0.20.3"),
    Fix("safe-del", "lifetime.guard_del", _CPU_OPTIMIZERS, "*.__del__", "<0.20.3"),
)

_INFERENCE = (
    Fix("injection", "inference.inject_our_layers", "inference.engine",
        "InferenceEngine.__init__ InferenceEngine.destroy DeepSpeedTransformerInference "
        "replace_with_kernel_inject enable_cuda_graph"),
    Fix("layer-cache", "inference.follow_the_cache",
        "model_implementations.transformers.ds_transformer",
        "DeepSpeedTransformerInference.forward DeepSpeedSelfAttention layer_past "
        "~compute_attention"),
)

_TRAINING_LAYER = (
    Fix("training-layer", "training_layer.take_any_length", "ops.transformer.transformer",
        "DeepSpeedTransformerLayer.forward DeepSpeedTransformerFunction attn_qkvw grads "
        "layer_norm_eps normalize_invertible gelu_checkpoint attn_dropout_checkpoint return_tuple"),
)

_QUANTIZED_WEIGHTS = (
    Fix("fp-no-zero", "linear.fp_quantize.drop_zero", _FP_QUANTIZE, "FP_Quantize",
        ">=0.14.1,<0.20"),
    Fix("fp-quantize", "linear.fp_quantize.accept_any_tensor", _FP_QUANTIZE,
        "FP_Quantize.quantize FP_Quantize.dequantize FP_Quantize.selective_dequantize "
        "FP_Quantize.get_scales fp_quant_module", ">=0.14.1"),
    Fix("fp-move", "linear.fp_quantize.move_only_tensors", _FP_QUANTIZE, "FP_Quantize.to",
        _HAS_LINEAR),
    Fix("fp8-matmul", "linear.fp_quantize.multiply_natively", "ops.fp_quantizer.fp8_gemm",
        "matmul_fp8", _HAS_LINEAR),
    Fix("quantized-anywhere", "linear.parameters.quantize_anywhere", _QUANTIZED,
        "QuantizedParameter._ensure_quantized QuantizedParameter.dequantized QuantizedParameter.to",
        _HAS_LINEAR),
    Fix("quantized-copy", "linear.parameters.copy_whole", _QUANTIZED,
        "QuantizedParameter.__setstate__ QuantizedParameter.__deepcopy__", _HAS_LINEAR),
    Fix("quantized-linear", "linear.layers.multiply_packed", _QUANTIZED, "QuantizedLinear.forward",
        _HAS_LINEAR),
    Fix("quantized-load", "linear.loading.load_any_weight", _LORA,
        "QuantizedLinear LoRAOptimizedLinear._load_from_state_dict", _HAS_LINEAR),
    Fix("lora-bias", "linear.layers.accept_any_layer", _LORA,
        "LoRAOptimizedLinear.init_lora OptimizedLinear.__new__", _HAS_LINEAR),
    Fix("lora-forward", "linear.layers.gather_packed", _LORA,
        "LoRAOptimizedLinear.forward LoRAOptimizedLinear.full_weight", _HAS_LINEAR),
    Fix("lora-offload", "linear.engine.offload_any_base", _ENGINE,
        "*._optimized_linear_offload_setup *._configure_distributed_model *._set_client_model",
        _HAS_LINEAR),
    Fix("zero-dtype", "linear.engine.put_floats_first", _ENGINE,
        "*._configure_zero_optimizer ~_convert_to_zero_parameters", _HAS_LINEAR),
    Fix("lora-checkpoint", "linear.engine.save_every_shard", _ENGINE,
        "*.save_checkpoint *.load_module_state_dict FROZEN_PARAM_FRAGMENTS", _HAS_LINEAR),
    Fix("linear-init", "linear.context.convert_after_loading", "linear.context_manager",
        "Init.__enter__ Init.__exit__ init_lora", _HAS_LINEAR),
)

_DISK = (
    Fix("swap-buffers", "disk.lock_buffers",
        f"{_SWAP}.utils {_SWAP}.async_swapper {_SWAP}.optimizer_utils "
        f"{_SWAP}.partitioned_optimizer_swapper {_SWAP}.partitioned_param_swapper",
        "get_accelerator", "<0.19.5"),
    Fix("swap-dtype", "disk.keep_parameter_dtype", f"{_SWAP}.partitioned_param_swapper",
        "AsyncPartitionedParameterSwapper.__init__ invalid_buffer", "<0.20.3"),
    Fix("swap-gradients", "disk.keep_every_gradient", "runtime.zero.stage3", "*.partition_grads",
        "<0.12.4"),
    Fix("swap-names", "disk.name_masters_in_time", "runtime.zero.stage3",
        "*._swap_in_sub_group_to_flat_buffer fp16_partitioned_groups_flat_id", ">=0.13,<0.14.5"),
    Fix("swap-asserts", "disk.need_asserts", f"{_SWAP}.utils io.base_io_buffer",
        "swap_out_tensors"),
    Fix("swap-save", "swapped_checkpoints.save_live_files", _ENGINE,
        "*.save_checkpoint *._save_zero_checkpoint ~swap_params_info", ">=0.13"),
    Fix("swap-resume", "swapped_checkpoints.resume_whole", _ENGINE,
        "*.load_checkpoint *._load_checkpoint *._load_zero_checkpoint *._get_zero_param_shapes "
        "~_rigid_load_state_dict ~_restore_from_bit16_weights ~_swappable_optimizer_subgroup "
        "~_prepare_sub_group ~_release_sub_group ~_reassign_or_swap_out_partitioned_parameters "
        "~_set_fp32_optimizer_param_groups ~_io_aligned_numel ~add_state_tensors "
        "~fp16_partitioned_groups_flat_numel ~sub_group_to_group_id", ">=0.13"),
    Fix("register-once", "disk.register_once", _CUDA, "CUDA_Accelerator.register_host_memory",
        ">=0.20.3"),
    Fix("writer-buffer", "disk.lock_writer_buffer", "runtime.model_checkpointing.writer_factory",
        "CheckpointWriterFactory._setup_for_aio _dnvme_handle _io_buffer", _HAS_WRITER),
    Fix("writer-open", "disk.write_anywhere", _FAST_WRITER, "os O_DIRECT", _HAS_WRITER),
    Fix("writer-close", "disk.close_when_done", _FAST_WRITER,
        "FastFileWriter._fini FastFileWriter._force_drain _aio_fd", f"{_HAS_WRITER},<0.19.5"),
    Fix("writer-launcher", "disk.count_machines", "runtime.model_checkpointing.utils",
        "create_universal_parallel_info os", _HAS_WRITER),
    Fix("writer-load", "disk.load_as_the_default_does",
        "runtime.checkpoint_engine.fast_checkpoint_engine "
        "runtime.checkpoint_engine.decoupled_checkpoint_engine",
        "FastCheckpointEngine.load DecoupledCheckpointEngine.load", _HAS_WRITER),
    Fix("io-engines", "ds_io.repair_engines", "nvme.io_engine",
        "AIOBasic_Engine TorchIO_Engine Torch_FastIO_Engine", _HAS_WRITER),
    Fix("no-dd", "ds_io.skip_dd", "nvme.test_ds_aio_utils", "create_file", ">=0.15.2"),
    Fix("drive-letters", "ds_io.allow_drive_letters", "nvme.ds_aio_args", "refine_args",
        ">=0.15.2"),
)
# fmt: on

FIXES = (
    *_OPS,
    *_MACHINE,
    *_LIBRARIES,
    *_OPTIMIZERS,
    *_INFERENCE,
    *_TRAINING_LAYER,
    *_QUANTIZED_WEIGHTS,
    *_DISK,
)
