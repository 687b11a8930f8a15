"""The fixes to how a config is read."""

from .fix import ENGINE, Fix, Harm

FIXES = (
    Fix(
        name="config-values",
        function="config.entries.read_as_typed",
        inside_deepspeed="runtime.config",
        targets="DeepSpeedConfig.__init__ _param_dict hjson dict_raise_error_on_duplicate_keys "
        "get_pipeline_config DEEPSPEED_OPTIMIZERS HybridEngineConfig ~DeepSpeedZeroConfig "
        "get_communication_data_type ~DeepSpeedMonitorConfig ~_deprecated_fields_check",
        harm=Harm.WRONG,
        symptom='In a [config](config.md), `"false"` counts as true, a misspelt key is ignored, '
        "and NVMe offload below stage 3 stays in memory. Numbers in quotes, fractional bucket "
        "sizes and syntax errors raise errors, most of which name neither the key nor the file.",
    ),
    Fix(
        name="config-arguments",
        function="config.entries.read_arguments",
        inside_deepspeed="runtime.config",
        targets="~initialize ~config_params ~deepspeed_config ~init_inference "
        "~DeepSpeedInferenceConfig",
        harm=Harm.STOPS,
        symptom="`init_inference()`, and on later releases `initialize()`, refuse a `Path` as the "
        "config. `init_inference()` also writes its keywords into the caller's dict.",
    ),
    Fix(
        name="config-uses",
        function="config.uses.check_when_used",
        inside_deepspeed=ENGINE,
        targets="DeepSpeedEngine._configure_optimizer DeepSpeedEngine._configure_basic_optimizer "
        "DeepSpeedEngine._scheduler_from_config client_lr_scheduler ~_configure_using_config_file",
        harm=Harm.WRONG,
        symptom="A learning rate beside the optimizer's `params` is ignored, and an unknown "
        '`warmup_type` becomes `log`. An unfilled `"auto"` counts as true, or raises an error that '
        "does not name its key.",
    ),
)
