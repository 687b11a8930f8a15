"""The fixes to swap folders."""

from .fix import ENGINE, Fix, Harm

FIXES = (
    Fix(
        name="swap-folders",
        function="offload.owners.own_folders",
        inside_deepspeed="runtime.swap_tensor.partitioned_param_swapper runtime.zero.stage3",
        targets="AsyncPartitionedParameterSwapper._configure_aio *._configure_tensor_swapping "
        "*.destroy *.checkpoint_event_prologue nvme_path ~swap_in_optimizer_state",
        harm=Harm.WRONG,
        symptom="Jobs or engines that share an `nvme_path` train on each other's state, or delete "
        "it. Swap files are never removed.",
    ),
    Fix(
        name="swap-release",
        function="offload.owners.let_go",
        inside_deepspeed=ENGINE,
        targets="*.__init__ *.destroy ~FWD_MODULE_STACK ~module_names ~param_names ~id_to_path",
        harm=Harm.LACKS,
        symptom="The swap files of weights that have moved to memory stay after `destroy()`. On "
        "older releases, global variables also keep a deleted model, and so its files.",
    ),
)
