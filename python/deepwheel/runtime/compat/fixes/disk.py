"""The fixes to disk offload, the fast writer and `ds_io`."""

from .fix import CUDA, ENGINE, Fix, Harm

_FAST_WRITER = "io.fast_file_writer"
_SWAP = "runtime.swap_tensor"
_HAS_WRITER = ">=0.17.1"

FIXES = (
    Fix(
        name="swap-buffers",
        function="offload.disk.lock_buffers",
        inside_deepspeed=f"{_SWAP}.utils {_SWAP}.async_swapper {_SWAP}.optimizer_utils "
        f"{_SWAP}.partitioned_optimizer_swapper {_SWAP}.partitioned_param_swapper",
        targets="get_accelerator",
        harm=Harm.STOPS,
        symptom="Disk offload needs memory that torch has pinned, and torch pins none without a "
        "GPU. It now uses our locked memory.",
        releases="<0.19.4",
    ),
    Fix(
        name="swap-dtype",
        function="offload.disk.keep_parameter_dtype",
        inside_deepspeed=f"{_SWAP}.partitioned_param_swapper",
        targets="AsyncPartitionedParameterSwapper.__init__ invalid_buffer",
        harm=Harm.WRONG,
        symptom="A parameter on disk turns into float16, whatever its dtype was.",
        releases="<0.20.2",
    ),
    Fix(
        name="swap-gradients",
        function="offload.disk.keep_every_gradient",
        inside_deepspeed="runtime.zero.stage3",
        targets="*.partition_grads",
        harm=Harm.WRONG,
        symptom="With the optimizer on disk, only the last gradient of each bucket is written "
        "there.",
        releases="<0.12.4",
    ),
    Fix(
        name="swap-names",
        function="offload.disk.name_masters_in_time",
        inside_deepspeed="runtime.zero.stage3",
        targets="*._swap_in_sub_group_to_flat_buffer fp16_partitioned_groups_flat_id",
        harm=Harm.STOPS,
        symptom="Parameters and optimizer state cannot both be on disk.",
        releases=">=0.13,<0.14.5",
    ),
    Fix(
        name="swap-asserts",
        function="offload.disk.need_asserts",
        inside_deepspeed=f"{_SWAP}.utils io.base_io_buffer",
        targets="swap_out_tensors",
        harm=Harm.WRONG,
        symptom="Under `python -O`, disk offload skips its disk I/O. It now refuses to run.",
    ),
    Fix(
        name="swap-save",
        function="offload.checkpoints.save_live_files",
        inside_deepspeed=ENGINE,
        targets="*.save_checkpoint *._save_zero_checkpoint ~swap_params_info",
        harm=Harm.STOPS,
        symptom="Saving a checkpoint with NVMe offload fails halfway on a second rank. It also "
        "copies stale swap files.",
        releases=">=0.13",
    ),
    Fix(
        name="swap-resume",
        function="offload.checkpoints.resume_whole",
        inside_deepspeed=ENGINE,
        targets="*.load_checkpoint *._load_checkpoint *._load_zero_checkpoint "
        "*._get_zero_param_shapes "
        "~_rigid_load_state_dict ~_restore_from_bit16_weights ~_swappable_optimizer_subgroup "
        "~_prepare_sub_group ~_release_sub_group ~_reassign_or_swap_out_partitioned_parameters "
        "~_set_fp32_optimizer_param_groups ~_io_aligned_numel ~add_state_tensors "
        "~fp16_partitioned_groups_flat_numel ~sub_group_to_group_id",
        harm=Harm.WRONG,
        symptom="Loading an [NVMe checkpoint](checkpoints.md#with-disk-offload) fails, or "
        "silently loses the moments and step counts, or all the weights. It now restores them all, "
        "or raises an error.",
        releases=">=0.13",
    ),
    Fix(
        name="register-once",
        function="offload.disk.register_once",
        inside_deepspeed=CUDA,
        targets="CUDA_Accelerator.register_host_memory",
        harm=Harm.LACKS,
        symptom="DeepSpeed would register our locked memory with CUDA a second time, which is an "
        "error.",
        releases=">=0.19.6",
    ),
    Fix(
        name="writer-buffer",
        function="offload.disk.lock_writer_buffer",
        inside_deepspeed="runtime.model_checkpointing.writer_factory",
        targets="CheckpointWriterFactory._setup_for_aio _dnvme_handle _io_buffer",
        harm=Harm.STOPS,
        symptom="The fast checkpoint writer cannot get its buffer without a GPU.",
        releases=_HAS_WRITER,
    ),
    Fix(
        name="writer-open",
        function="offload.disk.write_anywhere",
        inside_deepspeed=_FAST_WRITER,
        targets="os O_DIRECT",
        harm=Harm.WRONG,
        symptom="Before 0.20.4, the fast checkpoint writer corrupts a file that it writes over a "
        "longer one. It also needs `O_DIRECT`, which Windows lacks.",
        releases=_HAS_WRITER,
    ),
    Fix(
        name="writer-close",
        function="offload.disk.close_when_done",
        inside_deepspeed=_FAST_WRITER,
        targets="FastFileWriter._fini FastFileWriter._force_drain _aio_fd",
        harm=Harm.STOPS,
        symptom="The fast checkpoint writer leaves its file open, so Windows cannot delete or "
        "rename it.",
        releases=f"{_HAS_WRITER},<0.19.1",
    ),
    Fix(
        name="writer-zip",
        function="offload.fast_io.write_zip_once",
        inside_deepspeed=_FAST_WRITER,
        targets="FastFileWriter._window_bytes os fstat ftruncate",
        harm=Harm.STOPS,
        symptom="`FastFileWriter.save()` fails on Windows. It now runs there, and writes each "
        "byte once and in order.",
        releases=">=0.20.4",
    ),
    Fix(
        name="fast-reader",
        function="offload.fast_io.read_anywhere",
        inside_deepspeed="io.fast_file_reader",
        targets="FileMap.__init__ spans os pread",
        harm=Harm.STOPS,
        symptom="`FastFileReader` needs `os.pread` and `/proc`, and does not ask for binary mode, "
        "so it fails on Windows.",
        releases=">=0.20.4",
    ),
    Fix(
        name="no-fadvise",
        function="offload.fast_io.prefetch_if_possible",
        inside_deepspeed="checkpoint.autoep_universal",
        targets="_prefetch_key_ranges",
        harm=Harm.STOPS,
        symptom="The converter of expert checkpoints fails without `os.posix_fadvise`, as on "
        "Windows.",
        releases=">=0.20.4",
    ),
    Fix(
        name="io-engines",
        function="offload.ds_io.repair_engines",
        inside_deepspeed="nvme.io_engine",
        targets="AIOBasic_Engine TorchIO_Engine Torch_FastIO_Engine",
        harm=Harm.STOPS,
        symptom="Of the choices of `ds_io --engine`, only the default runs.",
        releases=_HAS_WRITER,
    ),
    Fix(
        name="no-dd",
        function="offload.ds_io.skip_dd",
        inside_deepspeed="nvme.test_ds_aio_utils",
        targets="create_file",
        harm=Harm.STOPS,
        symptom="`ds_io --read` makes its file with `dd`, which Windows lacks, and splits the "
        "path at spaces.",
        releases=">=0.15.2",
    ),
    Fix(
        name="drive-letters",
        function="offload.ds_io.allow_drive_letters",
        inside_deepspeed="nvme.ds_aio_args",
        targets="refine_args",
        harm=Harm.STOPS,
        symptom="`ds_io` cannot take `C:\\swap:0` as a folder and a device.",
        releases=">=0.15.2",
    ),
)
