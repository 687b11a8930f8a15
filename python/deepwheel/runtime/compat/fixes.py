"""Lists every change that the hook makes to DeepSpeed. Each fix's function says why."""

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

_OPS = (
    Fix(
        name="builders",
        function="ops.builders.supply_ops",
        inside_deepspeed="ops.op_builder.builder",
        targets="OpBuilder.load OpBuilder.jit_load OpBuilder.is_compatible",
    ),
    Fix(
        name="cpu-builders",
        function="ops.builders.offer_on_cpu",
        inside_deepspeed=_CPU,
        targets="CPU_Accelerator.get_op_builder NotImplementedBuilder",
    ),
    Fix(
        name="op-list",
        function="ops.report.list_ops",
        inside_deepspeed="ops.op_builder.all_ops",
        targets="ALL_OPS get_accelerator",
    ),
    Fix(
        name="installed-ops",
        function="ops.report.mark_installed",
        inside_deepspeed="git_version_info",
        targets="installed_ops torch_info",
    ),
    Fix(
        name="compatible-ops",
        function="ops.report.mark_compatible",
        inside_deepspeed="git_version_info",
        targets="compatible_ops",
        releases="<0.14.1",
    ),
    Fix(
        name="report",
        function="ops.report.drop_compiler_checks",
        inside_deepspeed="env_report",
        targets="nvcc_version op_report",
    ),
    Fix(
        name="no-statvfs",
        function="ops.report.skip_statvfs",
        inside_deepspeed="env_report",
        targets="get_shm_size",
        releases="<0.14.5",
    ),
)

_MACHINE = (
    Fix(
        name="no-cpuinfo",
        function="startup.probes.skip_cpuinfo",
        inside_deepspeed=f"{_CPU_ADAM} {_CPU_LION} runtime.reflow.reflow_cpu_adam "
        "runtime.reflow.reflow_cpu_lion",
        targets="cpuinfo",
        before_import=True,
    ),
    Fix(
        name="no-df",
        function="startup.probes.skip_df",
        inside_deepspeed="ops.transformer.inference.triton.matmul_ext",
        targets="subprocess check_output",
        releases=">=0.14.1",
        before_import=True,
    ),
    Fix(
        name="triton-cache",
        function="startup.probes.replace_triton_cache",
        inside_deepspeed="ops.transformer.inference.triton.matmul_ext",
        targets="os rename",
        releases="<0.16.3",
    ),
    Fix(
        name="quiet-cpu",
        function="startup.probes.accept_no_gpu",
        inside_deepspeed="accelerator.real_accelerator",
        targets="accel_logger",
        releases=">=0.14.1",
    ),
    Fix(
        name="find-cpu",
        function="startup.old_cpu.find_cpu",
        inside_deepspeed="accelerator.real_accelerator",
        targets="get_accelerator ds_accelerator",
        releases="<0.14.1",
    ),
    Fix(
        name="no-oneccl",
        function="startup.old_cpu.need_no_oneccl",
        inside_deepspeed=_CPU,
        targets="oneccl_bindings_for_pytorch _communication_backend_name",
        releases="<0.14.1",
        before_import=True,
    ),
    Fix(
        name="no-numactl",
        function="startup.old_cpu.count_one_cpu",
        inside_deepspeed=_CPU,
        targets="CPU_Accelerator.device_count",
        releases="<0.16",
    ),
    Fix(
        name="cpu-stream",
        function="startup.old_cpu.lend_stream",
        inside_deepspeed=_CPU,
        targets="CPU_Accelerator.current_stream",
        releases="<0.14.1",
    ),
    Fix(
        name="cpu-gradients",
        function="startup.old_cpu.sort_cpu_gradients",
        inside_deepspeed=_ENGINE,
        targets="split_half_float_double_sparse",
        releases="<0.13",
    ),
    Fix(
        name="pascal-fp16",
        function="startup.gpus.allow_pascal_fp16",
        inside_deepspeed=_CUDA,
        targets="CUDA_Accelerator.is_fp16_supported",
    ),
    Fix(
        name="cpu-fp16",
        function="inference.allow_cpu_fp16",
        inside_deepspeed=_CPU,
        targets="CPU_Accelerator.is_fp16_supported CPU_Accelerator.supported_dtypes",
    ),
    Fix(
        name="no-launcher",
        function="startup.ranks.need_no_launcher",
        inside_deepspeed="comm.comm",
        targets="init_distributed auto_mpi_discovery dist_init_required in_aml in_aws_sm",
    ),
    Fix(
        name="backend",
        function="startup.ranks.choose_backend",
        inside_deepspeed="comm.torch",
        targets="TorchBackend.init_process_group",
    ),
    Fix(
        name="stop-ranks",
        function="startup.launcher.stop_ranks",
        inside_deepspeed="launcher.runner",
        targets="main",
    ),
    Fix(
        name="utf8-files",
        function="startup.text_files.read_utf8",
        inside_deepspeed="runtime.config runtime.state_dict_factory "
        "runtime.tensor_parallel.init_utils "
        "compression.compress launcher.runner",
        targets="open",
        before_import=True,
    ),
)

_LIBRARIES = (
    Fix(
        name="jit-script",
        function="startup.libraries.lend_jit_script",
        inside_deepspeed="moe.sharded_moe runtime.zero.mics_utils sequence.fpdt_layer",
        targets="script",
        releases="<0.18.6",
        before_import=True,
    ),
    Fix(
        name="elastic-names",
        function="startup.libraries.lend_elastic_names",
        inside_deepspeed="elasticity.elastic_agent",
        targets="log _get_socket_with_port",
        releases="<0.14.4",
        before_import=True,
    ),
    Fix(
        name="numpy-bufsize",
        function="startup.libraries.lend_bufsize",
        inside_deepspeed="autotuning.scheduler",
        targets="BUFSIZE",
        releases="<0.14.4",
        before_import=True,
    ),
    Fix(
        name="zenflow-import",
        function="startup.libraries.lend_dynamo_decorator",
        inside_deepspeed="ops.adam.zenflow_torch_adam",
        targets="_disable_dynamo_if_unsupported",
        releases=">=0.17.5,<0.17.6",
        before_import=True,
    ),
    Fix(
        name="torch-helpers",
        function="startup.libraries.give_zeros_helpers",
        inside_deepspeed="runtime.utils",
        targets="_get_grad_fn_or_grad_acc",
        releases=">=0.18.3",
        before_import=True,
    ),
    Fix(
        name="torch-load",
        function="startup.libraries.load_own_classes",
        inside_deepspeed="runtime.checkpoint_engine.torch_checkpoint_engine inference.engine "
        "module_inject.replace_module checkpoint.deepspeed_checkpoint checkpoint.zero_checkpoint "
        "checkpoint.universal_checkpoint checkpoint.ds_to_universal utils.zero_to_fp32",
        targets="torch load",
        releases="<0.16",
    ),
)

_OPTIMIZERS = (
    Fix(
        name="cpu-adam-step",
        function="optimizers.steps.cpu_adam",
        inside_deepspeed=_CPU_ADAM,
        targets="*.step adam_w_mode fp32_optimizer_states",
    ),
    Fix(
        name="cpu-adagrad-step",
        function="optimizers.steps.cpu_adagrad",
        inside_deepspeed=_CPU_ADAGRAD,
        targets="*.step fp32_optimizer_states",
    ),
    Fix(
        name="cpu-lion-step",
        function="optimizers.steps.cpu_lion",
        inside_deepspeed=_CPU_LION,
        targets="*.step fp32_optimizer_states",
    ),
    Fix(
        name="fused-adam-step",
        function="optimizers.steps.fused_adam",
        inside_deepspeed=_FUSED_ADAM,
        targets="*.step adam_w_mode",
    ),
    Fix(
        name="fused-lion-step",
        function="optimizers.steps.fused_lion",
        inside_deepspeed="ops.lion.fused_lion",
        targets="*.step",
    ),
    Fix(
        name="fused-lamb-step",
        function="optimizers.steps.fused_lamb",
        inside_deepspeed="ops.lamb.fused_lamb",
        targets="*.step eps_mode lamb_coeffs",
    ),
    Fix(
        name="fused-adam-counts",
        function="optimizers.checkpoints.recover_step_counts",
        inside_deepspeed=_FUSED_ADAM,
        targets="FusedAdam",
    ),
    Fix(
        name="fp32-state",
        function="optimizers.checkpoints.keep_fp32_state",
        inside_deepspeed=_CPU_OPTIMIZERS,
        targets="fp32_optimizer_states",
        releases="<0.20.3",
    ),
    Fix(
        name="safe-del",
        function="optimizers.lifetime.guard_del",
        inside_deepspeed=_CPU_OPTIMIZERS,
        targets="*.__del__",
        releases="<0.20.3",
    ),
)

_INFERENCE = (
    Fix(
        name="injection",
        function="inference.inject_our_layers",
        inside_deepspeed="inference.engine",
        targets="InferenceEngine.__init__ InferenceEngine.destroy DeepSpeedTransformerInference "
        "replace_with_kernel_inject enable_cuda_graph",
    ),
    Fix(
        name="layer-cache",
        function="inference.follow_the_cache",
        inside_deepspeed="model_implementations.transformers.ds_transformer",
        targets="DeepSpeedTransformerInference.forward DeepSpeedSelfAttention layer_past "
        "~compute_attention",
    ),
)

_TRAINING_LAYER = (
    Fix(
        name="training-layer",
        function="bert_layer.take_any_length",
        inside_deepspeed="ops.transformer.transformer",
        targets="DeepSpeedTransformerLayer.forward DeepSpeedTransformerFunction attn_qkvw grads "
        "layer_norm_eps normalize_invertible gelu_checkpoint attn_dropout_checkpoint return_tuple",
    ),
)

_QUANTIZED_WEIGHTS = (
    Fix(
        name="fp-no-zero",
        function="linear.fp_quantize.drop_zero",
        inside_deepspeed=_FP_QUANTIZE,
        targets="FP_Quantize",
        releases=">=0.14.1,<0.20",
    ),
    Fix(
        name="fp-quantize",
        function="linear.fp_quantize.accept_any_tensor",
        inside_deepspeed=_FP_QUANTIZE,
        targets="FP_Quantize.quantize FP_Quantize.dequantize FP_Quantize.selective_dequantize "
        "FP_Quantize.get_scales fp_quant_module",
        releases=">=0.14.1",
    ),
    Fix(
        name="fp-move",
        function="linear.fp_quantize.move_only_tensors",
        inside_deepspeed=_FP_QUANTIZE,
        targets="FP_Quantize.to",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="fp8-matmul",
        function="linear.fp_quantize.multiply_natively",
        inside_deepspeed="ops.fp_quantizer.fp8_gemm",
        targets="matmul_fp8",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="quantized-anywhere",
        function="linear.parameters.quantize_anywhere",
        inside_deepspeed=_QUANTIZED,
        targets="QuantizedParameter._ensure_quantized QuantizedParameter.dequantized "
        "QuantizedParameter.to",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="quantized-copy",
        function="linear.parameters.copy_whole",
        inside_deepspeed=_QUANTIZED,
        targets="QuantizedParameter.__setstate__ QuantizedParameter.__deepcopy__",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="quantized-linear",
        function="linear.layers.multiply_packed",
        inside_deepspeed=_QUANTIZED,
        targets="QuantizedLinear.forward",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="quantized-load",
        function="linear.loading.load_any_weight",
        inside_deepspeed=_LORA,
        targets="QuantizedLinear LoRAOptimizedLinear._load_from_state_dict",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="lora-bias",
        function="linear.layers.accept_any_layer",
        inside_deepspeed=_LORA,
        targets="LoRAOptimizedLinear.init_lora OptimizedLinear.__new__",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="lora-forward",
        function="linear.layers.gather_packed",
        inside_deepspeed=_LORA,
        targets="LoRAOptimizedLinear.forward LoRAOptimizedLinear.full_weight",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="lora-offload",
        function="linear.engine.offload_any_base",
        inside_deepspeed=_ENGINE,
        targets="*._optimized_linear_offload_setup *._configure_distributed_model "
        "*._set_client_model",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="zero-dtype",
        function="linear.engine.put_floats_first",
        inside_deepspeed=_ENGINE,
        targets="*._configure_zero_optimizer ~_convert_to_zero_parameters",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="lora-checkpoint",
        function="linear.engine.save_every_shard",
        inside_deepspeed=_ENGINE,
        targets="*.save_checkpoint *.load_module_state_dict FROZEN_PARAM_FRAGMENTS",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="linear-init",
        function="linear.context.convert_after_loading",
        inside_deepspeed="linear.context_manager",
        targets="Init.__enter__ Init.__exit__ init_lora",
        releases=_HAS_LINEAR,
    ),
)

_DISK = (
    Fix(
        name="swap-buffers",
        function="offload.disk.lock_buffers",
        inside_deepspeed=f"{_SWAP}.utils {_SWAP}.async_swapper {_SWAP}.optimizer_utils "
        f"{_SWAP}.partitioned_optimizer_swapper {_SWAP}.partitioned_param_swapper",
        targets="get_accelerator",
        releases="<0.19.5",
    ),
    Fix(
        name="swap-dtype",
        function="offload.disk.keep_parameter_dtype",
        inside_deepspeed=f"{_SWAP}.partitioned_param_swapper",
        targets="AsyncPartitionedParameterSwapper.__init__ invalid_buffer",
        releases="<0.20.3",
    ),
    Fix(
        name="swap-gradients",
        function="offload.disk.keep_every_gradient",
        inside_deepspeed="runtime.zero.stage3",
        targets="*.partition_grads",
        releases="<0.12.4",
    ),
    Fix(
        name="swap-names",
        function="offload.disk.name_masters_in_time",
        inside_deepspeed="runtime.zero.stage3",
        targets="*._swap_in_sub_group_to_flat_buffer fp16_partitioned_groups_flat_id",
        releases=">=0.13,<0.14.5",
    ),
    Fix(
        name="swap-asserts",
        function="offload.disk.need_asserts",
        inside_deepspeed=f"{_SWAP}.utils io.base_io_buffer",
        targets="swap_out_tensors",
    ),
    Fix(
        name="swap-save",
        function="offload.checkpoints.save_live_files",
        inside_deepspeed=_ENGINE,
        targets="*.save_checkpoint *._save_zero_checkpoint ~swap_params_info",
        releases=">=0.13",
    ),
    Fix(
        name="swap-resume",
        function="offload.checkpoints.resume_whole",
        inside_deepspeed=_ENGINE,
        targets="*.load_checkpoint *._load_checkpoint *._load_zero_checkpoint "
        "*._get_zero_param_shapes "
        "~_rigid_load_state_dict ~_restore_from_bit16_weights ~_swappable_optimizer_subgroup "
        "~_prepare_sub_group ~_release_sub_group ~_reassign_or_swap_out_partitioned_parameters "
        "~_set_fp32_optimizer_param_groups ~_io_aligned_numel ~add_state_tensors "
        "~fp16_partitioned_groups_flat_numel ~sub_group_to_group_id",
        releases=">=0.13",
    ),
    Fix(
        name="register-once",
        function="offload.disk.register_once",
        inside_deepspeed=_CUDA,
        targets="CUDA_Accelerator.register_host_memory",
        releases=">=0.20.3",
    ),
    Fix(
        name="writer-buffer",
        function="offload.disk.lock_writer_buffer",
        inside_deepspeed="runtime.model_checkpointing.writer_factory",
        targets="CheckpointWriterFactory._setup_for_aio _dnvme_handle _io_buffer",
        releases=_HAS_WRITER,
    ),
    Fix(
        name="writer-open",
        function="offload.disk.write_anywhere",
        inside_deepspeed=_FAST_WRITER,
        targets="os O_DIRECT",
        releases=_HAS_WRITER,
    ),
    Fix(
        name="writer-close",
        function="offload.disk.close_when_done",
        inside_deepspeed=_FAST_WRITER,
        targets="FastFileWriter._fini FastFileWriter._force_drain _aio_fd",
        releases=f"{_HAS_WRITER},<0.19.5",
    ),
    Fix(
        name="writer-launcher",
        function="offload.disk.count_machines",
        inside_deepspeed="runtime.model_checkpointing.utils",
        targets="create_universal_parallel_info os",
        releases=_HAS_WRITER,
    ),
    Fix(
        name="writer-stages",
        function="offload.disk.write_at_any_stage",
        inside_deepspeed="runtime.checkpoint_engine.utils",
        targets="create_checkpoint_engine config_params groups zero_stage has_moe_layers "
        "optimize_dp_state ~is_data_parallel_writer",
        releases=_HAS_WRITER,
    ),
    Fix(
        name="writer-load",
        function="offload.disk.load_as_the_default_does",
        inside_deepspeed="runtime.checkpoint_engine.fast_checkpoint_engine "
        "runtime.checkpoint_engine.decoupled_checkpoint_engine",
        targets="FastCheckpointEngine.load DecoupledCheckpointEngine.load",
        releases=_HAS_WRITER,
    ),
    Fix(
        name="writer-zip",
        function="offload.fast_io.write_zip_once",
        inside_deepspeed=_FAST_WRITER,
        targets="FastFileWriter._window_bytes os fstat ftruncate",
        releases=">=0.20.4",
    ),
    Fix(
        name="fast-reader",
        function="offload.fast_io.read_anywhere",
        inside_deepspeed="io.fast_file_reader",
        targets="FileMap.__init__ spans os pread",
        releases=">=0.20.4",
    ),
    Fix(
        name="no-fadvise",
        function="offload.fast_io.prefetch_if_possible",
        inside_deepspeed="checkpoint.autoep_universal",
        targets="_prefetch_key_ranges",
        releases=">=0.20.4",
    ),
    Fix(
        name="io-engines",
        function="offload.ds_io.repair_engines",
        inside_deepspeed="nvme.io_engine",
        targets="AIOBasic_Engine TorchIO_Engine Torch_FastIO_Engine",
        releases=_HAS_WRITER,
    ),
    Fix(
        name="no-dd",
        function="offload.ds_io.skip_dd",
        inside_deepspeed="nvme.test_ds_aio_utils",
        targets="create_file",
        releases=">=0.15.2",
    ),
    Fix(
        name="drive-letters",
        function="offload.ds_io.allow_drive_letters",
        inside_deepspeed="nvme.ds_aio_args",
        targets="refine_args",
        releases=">=0.15.2",
    ),
)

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
