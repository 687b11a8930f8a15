"""The fixes that give DeepSpeed our ops."""

from .fix import CPU, Fix

FIXES = (
    Fix(
        name="builders",
        function="ops.builders.supply_ops",
        inside_deepspeed="ops.op_builder.builder",
        targets="OpBuilder.load OpBuilder.jit_load OpBuilder.is_compatible",
    ),
    Fix(
        name="cpu-builders",
        function="ops.builders.offer_on_cpu",
        inside_deepspeed=CPU,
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
