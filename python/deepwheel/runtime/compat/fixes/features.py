"""The fixes to DeepSpeed's optional features and tools."""

from .fix import ENGINE, Fix, Harm

FIXES = (
    Fix(
        name="muon-eager",
        function="features.compiling.leave_muon_eager",
        inside_deepspeed="runtime.compiler",
        targets="compile",
        harm=Harm.STOPS,
        symptom="Muon's first step fails without a C++ compiler, or on a GPU without triton.",
        releases=">=0.18.3",
    ),
    Fix(
        name="helpers-eager",
        function="features.compiling.leave_helpers_eager",
        inside_deepspeed="utils.torch",
        targets="jit_script_compat",
        harm=Harm.STOPS,
        symptom="MoE layers, MiCS and FPDT fail without a C++ compiler, or on a GPU without "
        "triton.",
        releases=">=0.18.6",
    ),
    Fix(
        name="muon-step",
        function="features.muon.step_in_the_optimizer",
        inside_deepspeed=f"{ENGINE} runtime.bf16_optimizer runtime.zero.stage_1_and_2 "
        "runtime.zero.stage3 runtime.zero.muon.muon_optimizer runtime.zero.muon.original_muon",
        targets="MuonWithAuxAdam.step muon_update DeepSpeedEngine._configure_optimizer "
        "single_partition_of_fp32_groups round_robin_bit16_groups bit16_groups_flat "
        "fp32_groups_flat_partition bf16_groups_flat fp32_partitioned_groups_flat",
        harm=Harm.WRONG,
        symptom="Clipping shrinks Muon's update instead of the gradient. Before 0.19.8, Muon is "
        "also plain SGD with offload, and its update is divided by the float16 loss scale.",
        releases=">=0.17.6",
    ),
    Fix(
        name="muon-groups",
        function="features.muon.follow_groups",
        inside_deepspeed=ENGINE,
        targets="MUON_OPTIMIZER DeepSpeedEngine._configure_basic_optimizer "
        "DeepSpeedEngine.zero_optimization_stage",
        harm=Harm.WRONG,
        symptom="The config's Muon fails on parameter groups or ignores their settings. It trains "
        "a model built under `zero.Init` with Adam.",
        releases=">=0.17.6,<0.19.7",
    ),
    Fix(
        name="zenflow",
        function="features.zenflow.run_on_plain_offload",
        inside_deepspeed=ENGINE,
        targets="DeepSpeedEngine.zenflow_config DeepSpeedEngine._configure_optimizer "
        "DeepSpeedEngine._load_checkpoint ~_restore_from_bit16_weights ~steps_per_epoch "
        "DeepSpeedEngine._take_model_step ~overlap_step ~_lazy_init_hp_params_optimizer_state",
        harm=Harm.WRONG,
        symptom="With ZenFlow on stages 1 and 2, `initialize()` or the export of a checkpoint "
        "scrambles the matrices. `gradient_accumulation_steps` is ignored.",
        releases=">=0.17.5",
    ),
    Fix(
        name="recompute",
        function="features.recompute.run_on_torchs",
        inside_deepspeed="runtime.activation_checkpointing.checkpointing",
        targets="checkpoint non_reentrant_checkpoint configure reset get_cuda_rng_tracker mpu "
        "CPU_CHECKPOINT PARTITION_ACTIVATIONS CONTIGUOUS_CHECKPOINTING num_layers SYNCHRONIZE "
        "PROFILE_TIME timers Timers dist get_accelerator",
        harm=Harm.WRONG,
        symptom="With `cpu_checkpointing` or `partition_activations`, `deepspeed.checkpointing` "
        "overwrites its arguments, so a residual or a shared mask is wrong. Before 0.19.8 it "
        "does not run without a GPU.",
    ),
    Fix(
        name="no-home",
        function="startup.probes.need_no_cache_folder",
        inside_deepspeed="ops.transformer.inference.triton.matmul_ext",
        targets="AutotuneCacheManager.__init__ AutotuneCacheManager.load AutotuneCacheManager.put "
        "file_path",
        harm=Harm.STOPS,
        symptom="Where triton is installed, importing DeepSpeed or its inference ops fails if the "
        "home folder is missing or cannot be written.",
        before_import=True,
    ),
    Fix(
        name="export-fp32",
        function="features.export.export_any_stage",
        inside_deepspeed=f"{ENGINE} utils.zero_to_fp32",
        targets="_get_fp32_state_dict_from_zero_checkpoint argparse ArgumentParser "
        "convert_zero_checkpoint_to_fp32_state_dict DeepSpeedEngine._save_checkpoint "
        "DeepSpeedEngine._copy_recovery_script DeepSpeedEngine._get_zero_frozen_param_attributes",
        harm=Harm.WRONG,
        symptom="`zero_to_fp32` leaves out the frozen weights of stage 1, and on 0.16.0 writes "
        "uninitialized memory. It fails without ZeRO, with NVMe offload, and on most releases "
        "with tied weights in safetensors.",
    ),
    Fix(
        name="export-ties",
        function="features.export.save_every_name",
        inside_deepspeed=ENGINE,
        targets="DeepSpeedEngine._get_shared_params DeepSpeedEngine.module_state_dict "
        "DeepSpeedEngine._zero3_consolidated_16bit_state_dict",
        harm=Harm.WRONG,
        symptom="Weights exported from stage 3 lack the second name of a layer that is used "
        "twice. `exclude_frozen_parameters` keeps a frozen weight that is tied.",
    ),
)
