"""The fixes that let DeepSpeed start on any machine, with any torch and numpy."""

from .fix import CPU, CPU_ADAM, CPU_LION, CUDA, ENGINE, Fix

FIXES = (
    Fix(
        name="no-cpuinfo",
        function="startup.probes.skip_cpuinfo",
        inside_deepspeed=f"{CPU_ADAM} {CPU_LION} runtime.reflow.reflow_cpu_adam "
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
        inside_deepspeed=CPU,
        targets="oneccl_bindings_for_pytorch _communication_backend_name",
        releases="<0.14.1",
        before_import=True,
    ),
    Fix(
        name="no-numactl",
        function="startup.old_cpu.count_one_cpu",
        inside_deepspeed=CPU,
        targets="CPU_Accelerator.device_count",
        releases="<0.16",
    ),
    Fix(
        name="cpu-stream",
        function="startup.old_cpu.lend_stream",
        inside_deepspeed=CPU,
        targets="CPU_Accelerator.current_stream",
        releases="<0.14.1",
    ),
    Fix(
        name="cpu-gradients",
        function="startup.old_cpu.sort_cpu_gradients",
        inside_deepspeed=ENGINE,
        targets="split_half_float_double_sparse",
        releases="<0.13",
    ),
    Fix(
        name="pascal-fp16",
        function="startup.gpus.allow_pascal_fp16",
        inside_deepspeed=CUDA,
        targets="CUDA_Accelerator.is_fp16_supported",
    ),
    Fix(
        name="cpu-fp16",
        function="inference.allow_cpu_fp16",
        inside_deepspeed=CPU,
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
        "checkpoint.universal_checkpoint checkpoint.ds_to_universal utils.zero_to_fp32 "
        "runtime.base_optimizer",
        targets="torch load",
        releases="<0.16",
    ),
)
