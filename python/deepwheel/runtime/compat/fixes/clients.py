"""The fixes for Trainer, accelerate and other programs that drive DeepSpeed."""

from .fix import ENGINE, Fix, Harm

FIXES = (
    Fix(
        name="accelerate-cpu-ranks",
        function="clients.cpu_ranks.count_cpu_ranks",
        inside_deepspeed=ENGINE,
        targets="get_accelerator ~init_distributed",
        harm=Harm.WRONG,
        symptom="Under `Trainer` or accelerate, several CPU ranks all train on the same rows, and "
        "each acts as the main process. Older versions of accelerate ask for a GPU instead.",
    ),
    Fix(
        name="zero-init-ranks",
        function="clients.zero_init.join_before_reading",
        inside_deepspeed="runtime.zero.partition_parameters",
        targets="Init.__init__ dist init_distributed",
        harm=Harm.STOPS,
        symptom="On several ranks, `zero.Init` rejects a correct `train_batch_size` unless "
        "`deepspeed.init_distributed()` ran first. That stops ZeRO-3 under `Trainer` with "
        "`use_cpu=True`.",
    ),
    Fix(
        name="accelerate-optimizer",
        function="clients.optimizers.keep_optimizer",
        inside_deepspeed=ENGINE,
        targets="zero_force_ds_cpu_optimizer client_optimizer "
        "DeepSpeedEngine._configure_optimizer DeepSpeedEngine.zero_use_cpu_optimizer",
        harm=Harm.WRONG,
        symptom="With optimizer offload, `Trainer` and accelerate train with Adam and L2 decay in "
        "place of SGD, Adafactor, 8-bit AdamW or your own `DeepSpeedCPUAdam`. After "
        "`load_state()`, a scheduler no longer changes the learning rate.",
    ),
    Fix(
        name="accelerate-short-window",
        function="clients.accumulation.end_short_windows",
        inside_deepspeed=ENGINE,
        targets="DeepSpeedEngine.set_gradient_accumulation_boundary "
        "DeepSpeedEngine.gradient_accumulation_steps",
        harm=Harm.WRONG,
        symptom="With accelerate before 1.8, an epoch whose last accumulation window is short ends "
        "without its step. Those gradients go into the next epoch, or are lost.",
    ),
    Fix(
        name="accelerate-no-sync",
        function="clients.accumulation.allow_no_sync",
        inside_deepspeed=ENGINE,
        targets="DeepSpeedEngine.no_sync DeepSpeedEngine.zero_optimization_partition_gradients",
        harm=Harm.STOPS,
        symptom="On several ranks, `accelerator.accumulate()` of older versions of accelerate "
        "stops with an assertion about `no_sync`.",
        releases=">=0.16",
    ),
    Fix(
        name="frozen-recompute",
        function="clients.recomputing.keep_frozen_weights",
        inside_deepspeed="runtime.zero.parameter_offload",
        targets="DeepSpeedZeRoOffload.__init__ ds_id",
        harm=Harm.STOPS,
        symptom="ZeRO-3 with LoRA or other frozen weights raises `CheckpointError` under gradient "
        "checkpointing with `use_reentrant=False`, which is the default in transformers 5.",
        releases="<0.19.3",
    ),
    Fix(
        name="frozen-leaf-input",
        function="clients.frozen_inputs.train_first_leaf",
        inside_deepspeed="runtime.zero.stage3",
        targets="*.create_reduce_and_remove_grad_hooks leaf_parameters _leaf_module_hooks",
        harm=Harm.STOPS,
        symptom="ZeRO-3 fails if the first trained weights are in a leaf module, as with adapters "
        "on a mixture's experts alone.",
        releases=">=0.13.2",
    ),
)
