"""The fixes to DeepSpeed's optimizer classes."""

from .fix import CPU_ADAM, CPU_LION, Fix, Harm

_CPU_ADAGRAD = "ops.adagrad.cpu_adagrad"
_FUSED_ADAM = "ops.adam.fused_adam"
_CPU_OPTIMIZERS = f"{CPU_ADAM} {_CPU_ADAGRAD} {CPU_LION}"

FIXES = (
    Fix(
        name="cpu-adam-step",
        function="optimizers.steps.cpu_adam",
        inside_deepspeed=CPU_ADAM,
        targets="DeepSpeedCPUAdam.step adam_w_mode fp32_optimizer_states",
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
        inside_deepspeed=CPU_LION,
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
        name="optimizer-maximize",
        function="optimizers.maximize.take_maximize",
        inside_deepspeed=f"{_CPU_OPTIMIZERS} {_FUSED_ADAM} ops.lion.fused_lion ops.lamb.fused_lamb",
        targets="*.__init__",
        harm=Harm.WRONG,
        symptom="DeepSpeed's optimizers ignore `maximize` in a parameter group or in a checkpoint "
        "from torch, and so step the wrong way. In a config, it raises a `TypeError`.",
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
        releases="<0.20.2",
    ),
    Fix(
        name="safe-del",
        function="optimizers.lifetime.guard_del",
        inside_deepspeed=_CPU_OPTIMIZERS,
        targets="*.__del__",
        releases="<0.19.8",
    ),
)
