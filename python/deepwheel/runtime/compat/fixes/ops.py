"""The fixes that give DeepSpeed our ops."""

from .fix import CPU, Fix, Harm

_HAS_SPARSE_ATTENTION = "<0.19.7"

FIXES = (
    Fix(
        name="builders",
        function="ops.builders.supply_ops",
        inside_deepspeed="ops.op_builder.builder",
        targets="OpBuilder.load OpBuilder.jit_load OpBuilder.is_compatible",
        harm=Harm.LACKS,
        symptom="Each op is compiled at first use, and `shm_comm` unasked. Builders now load our "
        "ops; DeepSpeed's other ops report themselves incompatible, and loading one raises an "
        "error that names it. An application's own builders are left alone.",
    ),
    Fix(
        name="cpu-builders",
        function="ops.builders.offer_on_cpu",
        inside_deepspeed=CPU,
        targets="CPU_Accelerator.get_op_builder NotImplementedBuilder",
        harm=Harm.LACKS,
        symptom="The CPU accelerator has no builder for some of our ops, and its error for an "
        "unavailable op does not name the op.",
    ),
    Fix(
        name="op-list",
        function="ops.report.list_ops",
        inside_deepspeed="ops.op_builder.all_ops",
        targets="ALL_OPS get_accelerator",
        harm=Harm.LACKS,
        symptom="On the CPU accelerator, `deepspeed.ops.__compatible_ops__` leaves out some of "
        "our ops.",
    ),
    Fix(
        name="installed-ops",
        function="ops.report.mark_installed",
        inside_deepspeed="git_version_info",
        targets="installed_ops torch_info",
        harm=Harm.LACKS,
        symptom="`installed_ops` describes the machine that built the package. It now marks our "
        "ops as installed, for whichever accelerator and torch are in use.",
    ),
    Fix(
        name="compatible-ops",
        function="ops.report.mark_compatible",
        inside_deepspeed="git_version_info",
        targets="compatible_ops",
        harm=Harm.LACKS,
        symptom="`compatible_ops` holds what was found at build time, not at import.",
        releases="<0.14.1",
    ),
    Fix(
        name="report",
        function="ops.report.drop_compiler_checks",
        inside_deepspeed="env_report",
        targets="nvcc_version op_report",
        harm=Harm.LACKS,
        symptom="`ds_report` shows FAIL without ninja and nvcc. In our wheels only, it no longer "
        "asks for them.",
    ),
    Fix(
        name="sparse-classes",
        function="ops.sparse_attention.supply_classes",
        inside_deepspeed="ops.sparse_attention.matmul ops.sparse_attention.softmax",
        targets="MatMul.__call__ Softmax.__call__",
        harm=Harm.STOPS,
        symptom="[Sparse attention](attention.md#sparse-attention) needs triton 1.0, which no "
        "supported torch can use.",
        releases=_HAS_SPARSE_ATTENTION,
        replaces_module=True,
    ),
    Fix(
        name="sparse-layouts",
        function="ops.sparse_attention.attend_by_tiles",
        inside_deepspeed="ops.sparse_attention.sparse_self_attention",
        targets="*.get_ops *.get_layout *.transpose_key_for_scores master_layout "
        "_need_layout_synchronization",
        harm=Harm.WRONG,
        symptom="Every `SparseSelfAttention` uses the layout of the first one that ran on a "
        "sequence of that length, and not its own.",
        releases=_HAS_SPARSE_ATTENTION,
    ),
    Fix(
        name="no-statvfs",
        function="ops.report.skip_statvfs",
        inside_deepspeed="env_report",
        targets="get_shm_size",
        harm=Harm.STOPS,
        symptom="`ds_report` fails on Windows, which has no `os.statvfs`.",
        releases="<0.14.5",
    ),
)
