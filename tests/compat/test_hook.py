"""The hook in our wheels, and over a stock DeepSpeed."""

import sys
from unittest import mock

import pytest
import torch

from ..support import installs
from ..support.machine import linux_only
from ..support.processes import in_fresh_process, run
from . import symptoms

every_version = installs.versions(pytest.mark.slow(group="compat"))


def hooks():
    return [finder for finder in sys.meta_path if hasattr(finder, "is_deepwheel_hook")]


def step_every_optimizer():
    for name in symptoms.OPTIMIZERS:
        params = symptoms.parameters()
        symptoms.optimizer_class(name)(params).step()
        assert params[0].lt(1).all()


QUIET_PROGRAM = """
import torch._dynamo
from tests.compat import symptoms, test_hook
with symptoms.starting_no_program():
    test_hook.step_every_optimizer()
"""


@pytest.mark.parametrize("version", [installs.OLDEST, installs.NEWEST])
def test_importing_and_stepping_start_nothing_and_print_nothing(version, monkeypatch):
    from deepwheel.runtime.compat.startup.probes import has_nvidia_driver

    if not has_nvidia_driver():
        monkeypatch.delenv("DS_ACCELERATOR")
    result = run(sys.executable, "-c", QUIET_PROGRAM, PYTHONPATH=installs.our_wheel(version))
    assert [line for line in result.stdout.splitlines() if "[INFO]" not in line] == []
    assert result.stderr == ""


def every_builder_loads_or_is_refused_by_name(accelerator):
    with (
        mock.patch.object(torch.cuda, "is_available", return_value=accelerator == "cuda"),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(8, 6)),
        mock.patch.dict(sys.modules, triton=None),
        symptoms.starting_no_program(),
    ):
        import deepspeed
        from deepspeed.ops.op_builder.all_ops import ALL_OPS

        assert deepspeed.get_accelerator()._name == accelerator
        symptoms.op_list()
        symptoms.installed_ops()
        symptoms.report()
        assert ALL_OPS.keys() >= symptoms.supplied()
        for name, builder in ALL_OPS.items():
            for load in (builder.load, builder.jit_load):
                if name in symptoms.SUPPLIED:
                    assert load().__name__ == f"_deepwheel.ops.{name}"
                else:
                    with pytest.raises(RuntimeError, match=f"op '{name}' is not available"):
                        load()


@every_version
@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_builders_on_each_accelerator(version, accelerator):
    in_fresh_process(
        every_builder_loads_or_is_refused_by_name,
        accelerator,
        path=installs.our_wheel(version),
        DS_ACCELERATOR=accelerator,
    )


def own_builder_is_left_alone():
    from deepspeed.ops.op_builder import OpBuilder

    class Mine(OpBuilder):
        absolute_name = sources = None

        def jit_load(self, verbose=True):
            return "compiled"

    assert Mine("mine").is_compatible()
    assert Mine("mine").load() == "compiled"


def test_an_applications_own_op_is_left_alone():
    in_fresh_process(own_builder_is_left_alone)


def activate_over_stock():
    import deepwheel

    deepwheel.activate()
    deepwheel.activate()
    with symptoms.starting_no_program():
        step_every_optimizer()
        symptoms.op_list()
        symptoms.installed_ops()
    deepwheel.activate()
    assert len(hooks()) == 1
    assert "+dw" not in sys.modules["deepspeed"].__version__
    assert "_deepwheel" not in sys.modules

    if not (
        lacked := getattr(sys.modules["deepspeed.ops.op_builder"], "ShareMemCommBuilder", None)
    ):
        return

    with (
        mock.patch("torch.utils.cpp_extension.load", return_value="compiled"),
        mock.patch("torch.utils.cpp_extension.verify_ninja_availability"),
        mock.patch.dict(sys.modules, ninja=mock.Mock()),
    ):
        assert not lacked().is_compatible()
        assert lacked().load() == "compiled"


@linux_only
@pytest.mark.parametrize("version", [installs.OLDEST, "0.17.5", installs.NEWEST])
@pytest.mark.parametrize("layout", [installs.stock, installs.checkout])
def test_activate_over_stock(version, layout):
    in_fresh_process(activate_over_stock, path=layout(version))


def activate_around_import():
    import deepwheel

    deepwheel.activate()
    assert not hooks()
    step_every_optimizer()
    deepwheel.activate()
    assert [type(hook).__module__ for hook in hooks()] == ["_deepwheel.compat.hook"]


def test_activate_does_nothing_over_our_wheel():
    in_fresh_process(activate_around_import)


def activate_late():
    import deepspeed  # noqa: F401

    import deepwheel

    deepwheel.activate()


def test_activate_after_a_stock_import_raises():
    with pytest.raises(RuntimeError, match=r"Call deepwheel\.activate\(\) first"):
        in_fresh_process(activate_late, path=installs.stock(installs.NEWEST))


def train_fused_adam(file, steps):
    params = symptoms.parameters(3)
    optimizer = symptoms.optimizer_class("fused-adam")(params)
    if file.exists():
        values, saved = torch.load(file, weights_only=True)
        optimizer.load_state_dict(saved)
        for param, value in zip(params, values):
            param.data = value
    for _ in range(steps):
        for param in params:
            param.grad = torch.cos(param.detach() * 100)
        optimizer.step()
    torch.save(([param.data for param in params], optimizer.state_dict()), file)
    return [param.tolist() for param in params], [optimizer.state[p]["step"] for p in params]


@every_version
def test_fused_adam_checkpoints_go_to_stock_and_back(version, tmp_path):
    def train(file, steps, skipped=""):
        options = {"path": installs.our_wheel(version), "DEEPWHEEL_SKIP_FIXES": skipped}
        return in_fresh_process(train_fused_adam, tmp_path / file, steps, **options)

    stock = "fused-adam-step,fused-adam-counts"  # DeepSpeed's own step, with only our kernel
    assert train("mixed", 3, stock)[1] == [0, 0, 3]
    assert train("mixed", 3)[1] == [6, 6, 6]
    assert train("mixed", 3, stock)[1] == [6, 6, 9]
    assert train("mixed", 3) == train("ours", 12)


def import_on_torch(version):
    import torch

    torch.__version__ = type(torch.__version__)(version)
    import deepspeed  # noqa: F401


def test_a_torch_that_is_too_old_is_refused():
    with pytest.raises(RuntimeError, match=r"needs torch 2\.1 or later, but 2\.0\.1\+cpu"):
        in_fresh_process(import_on_torch, "2.0.1+cpu")
