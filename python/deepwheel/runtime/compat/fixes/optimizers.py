"""The fixes to DeepSpeed's optimizer classes, and to the steps around them."""

from .fix import CPU_ADAM, CPU_LION, ENGINE, Fix, Harm

_CPU_ADAGRAD = "ops.adagrad.cpu_adagrad"
_FUSED_ADAM = "ops.adam.fused_adam"
_CPU_OPTIMIZERS = f"{CPU_ADAM} {_CPU_ADAGRAD} {CPU_LION}"

FIXES = (
    Fix(
        name="cpu-adam-step",
        function="optimizers.steps.cpu_adam",
        inside_deepspeed=CPU_ADAM,
        targets="DeepSpeedCPUAdam.step adam_w_mode fp32_optimizer_states",
        harm=Harm.LACKS,
        symptom="`DeepSpeedCPUAdam.step()` calls its op once for each tensor, so a bad tensor "
        "leaves the model half updated. It now validates every tensor and setting, then makes one "
        "native call. See the [other "
        "differences](optimizers.md#differences-from-stock-deepspeed).",
    ),
    Fix(
        name="cpu-adagrad-step",
        function="optimizers.steps.cpu_adagrad",
        inside_deepspeed=_CPU_ADAGRAD,
        targets="*.step fp32_optimizer_states",
        harm=Harm.LACKS,
        symptom="`DeepSpeedCPUAdagrad.step()` cannot take a sparse gradient with repeated "
        "indices, and a bad tensor leaves the model half updated. It now validates everything, "
        "then makes one native call.",
    ),
    Fix(
        name="cpu-lion-step",
        function="optimizers.steps.cpu_lion",
        inside_deepspeed=CPU_LION,
        targets="*.step fp32_optimizer_states",
        harm=Harm.LACKS,
        symptom="In `DeepSpeedCPULion.step()`, a bad tensor leaves the model half updated. It now "
        "validates everything, then makes one native call.",
    ),
    Fix(
        name="fused-adam-step",
        function="optimizers.steps.fused_adam",
        inside_deepspeed=_FUSED_ADAM,
        targets="*.step adam_w_mode",
        harm=Harm.WRONG,
        symptom="`FusedAdam` counts steps only on a group's last parameter, so a parameter that "
        "sits out a step gets the wrong bias correction. `step()` now validates everything, then "
        "makes one native call.",
    ),
    Fix(
        name="fused-lion-step",
        function="optimizers.steps.fused_lion",
        inside_deepspeed="ops.lion.fused_lion",
        targets="*.step",
        harm=Harm.LACKS,
        symptom="`FusedLion.step()` does not check its tensors. It now validates everything, "
        "counts steps for each parameter, and makes one native call.",
    ),
    Fix(
        name="fused-lamb-step",
        function="optimizers.steps.fused_lamb",
        inside_deepspeed="ops.lamb.fused_lamb",
        targets="*.step eps_mode lamb_coeffs",
        harm=Harm.WRONG,
        symptom="Given one gradient norm for a group, `FusedLamb.step()` applies it only to the "
        "first parameter. It now validates everything, then makes one native call.",
    ),
    Fix(
        name="interrupted-step",
        function="training.whole_steps.finish_steps",
        inside_deepspeed=f"{ENGINE} runtime.hybrid_engine runtime.pipe.engine",
        targets="*.step ~train_batch ~_take_model_step ~save_checkpoint ~load_checkpoint",
        harm=Harm.WRONG,
        symptom="Ctrl-C, or a signal handler that saves a checkpoint, can land in the middle of "
        "`engine.step()` or a pipeline's `train_batch()`. The weights, the optimizer, the "
        "scheduler and `global_steps` then disagree, and are saved so. The signal now "
        "[waits for the step](optimizers.md#ctrl-c-and-other-signals).",
    ),
    Fix(
        name="interrupted-trainer",
        function="clients.interrupted.finish_trainer_steps",
        inside_deepspeed=ENGINE,
        targets="DeepSpeedEngine.step",
        harm=Harm.WRONG,
        symptom="Under `Trainer`, Ctrl-C can land after the engine's step and before `Trainer` "
        "counts it, so a checkpoint saved then repeats a batch.",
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
        harm=Harm.WRONG,
        symptom="A `FusedAdam` [checkpoint](optimizers.md#checkpoints) has a group's step count "
        "on one parameter, and 0 on the others. Loading now recovers each parameter's count.",
    ),
    Fix(
        name="fp32-state",
        function="optimizers.checkpoints.keep_fp32_state",
        inside_deepspeed=_CPU_OPTIMIZERS,
        targets="fp32_optimizer_states",
        harm=Harm.WRONG,
        symptom="Loading a CPU optimizer's state rounds a half-precision parameter's float32 "
        "moments to 16 bits.",
        releases="<0.20.2",
    ),
    Fix(
        name="safe-del",
        function="optimizers.lifetime.guard_del",
        inside_deepspeed=_CPU_OPTIMIZERS,
        targets="*.__del__",
        harm=Harm.LACKS,
        symptom="When a CPU optimizer's constructor fails, its `__del__` prints an "
        "`AttributeError` over the real error.",
        releases="<0.19.8",
    ),
)
