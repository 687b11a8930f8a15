"""Runs cells in DeepSpeed, and compares their weights with the reference's."""

import contextlib
import gc
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch

from ...support.processes import in_fresh_process
from ...support.releases import is_release
from . import job, plain

# Of each tensor's change. The 16-bit limits are the noise of rounding, summed in another order.
LIMITS = {torch.float32: 2e-4, torch.float16: 0.01, torch.bfloat16: 0.05}
TUNINGS = {
    "none": {},
    "small buckets": {
        "reduce_bucket_size": 1000,  # less than a matrix
        "allgather_bucket_size": 500,
        "sub_group_size": 1500,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 10,
    },
    "overlap": {"overlap_comm": True, "reduce_bucket_size": 2000},
    "scattered": {"contiguous_gradients": False, "stage3_param_persistence_threshold": 100},
    "all-reduce": {"reduce_scatter": False, "stage3_param_persistence_threshold": 100},
    "round robin": {"round_robin_gradients": True},
}
SMALLEST_SWAP = 1024  # bytes


def config_of(cell, folder):
    zero = {"stage": cell.stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    for key, device in zip(("offload_optimizer", "offload_param"), cell.offloads):
        zero[key] = {"device": device}
        if device == "nvme":
            zero[key].update(nvme_path=str(folder / "swap"), buffer_count=8)
    if cell.offloads[1:] == ["nvme"]:
        zero["offload_param"].update(max_in_cpu=0, buffer_size=10_000, buffer_count=20)
    config = {
        "train_micro_batch_size_per_gpu": job.ROWS,
        "gradient_accumulation_steps": 3 if cell.accumulation == "three" else 1,
        "gradient_clipping": cell.clip,
        "zero_optimization": {**zero, **TUNINGS[cell.tuning]},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "aio": {"block_size": SMALLEST_SWAP},
    }
    if cell.dtype == "fp16":
        window = 1 if cell.event == "scale grows" else 1000
        config["fp16"] = {"enabled": True, "initial_scale_power": 6, "loss_scale_window": window}
    if cell.event == "fixed scale":
        config["fp16"]["loss_scale"] = 128
    if cell.dtype.startswith("bf16"):
        config["bf16"] = {"enabled": True}
    if cell.dtype.endswith("in fp32"):
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if cell.optimizer.startswith("config"):
        mode = {"adam_w_mode": False} if cell.optimizer == "config Adam" else {}
        config["optimizer"] = {"type": cell.optimizer.split()[1], "params": {**job.ADAM, **mode}}
    if cell.scheduler == "config":
        config["scheduler"] = {
            "type": "WarmupLR",
            "params": {**job.WARM_UP, "warmup_type": "linear"},
        }
    return config


def load_weights(model, weights, how="load_state_dict"):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        if torch.distributed.get_rank() == 0 or not hasattr(model.head.weight, "ds_id"):
            if how == "load_state_dict":
                model.load_state_dict(weights)
            elif how == "assigned to .data":
                for name, param in model.named_parameters():
                    param.data = weights[name].to(param)
            else:
                for name, param in model.named_parameters():
                    param.data.copy_(weights[name])


def model_for(cell, config, seed):
    import deepspeed

    model = job.Model(cell, seed)
    if cell.built == "whole" or cell.stage < 3:
        return model
    with deepspeed.zero.Init(config_dict_or_path=config):
        partitioned = job.Model(cell)
    load_weights(partitioned, model.state_dict())
    return partitioned


class Run:
    def __init__(self, cell, folder, seed, start=None):
        import deepspeed
        from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

        config = config_of(cell, folder)
        self.cell, model = cell, model_for(cell, config, seed)
        if start:
            load_weights(model, start)
        named = [(name, each, each.requires_grad) for name, each in model.named_parameters()]
        groups, given = job.groups_of(cell, named), {}
        if cell.optimizer.startswith("config"):
            given["model_parameters"] = groups
        elif cell.optimizer == "callable":
            given.update(model_parameters=groups, optimizer=lambda g: job.torch_optimizer(cell, g))
        elif cell.optimizer == "ours":
            given["optimizer"] = (DeepSpeedCPUAdam if cell.offloads else FusedAdam)(
                groups, **job.ADAM
            )
        else:
            given["optimizer"] = job.torch_optimizer(cell, groups)

        self.kept = None  # a scheduler that the engine never sees, as under accelerate
        exists = "model_parameters" not in given
        if cell.scheduler == "kept" and exists:
            self.kept = job.scheduler_for(given["optimizer"])
        elif cell.scheduler == "given" and exists:
            given["lr_scheduler"] = job.scheduler_for(given["optimizer"])
        elif cell.scheduler in ("given", "callable"):
            given["lr_scheduler"] = job.scheduler_for
        self.engine = deepspeed.initialize(model=model, config=config, **given)[0]
        if cell.scheduler == "kept" and not exists:
            self.kept = job.scheduler_for(self.engine.basic_optimizer)

    def step(self, step):
        cell, engine = self.cell, self.engine
        batches = job.window(cell, step, torch.distributed.get_rank())
        for batch in batches:
            is_last = batch is batches[-1]
            if cell.accumulation.startswith("by hand"):
                engine.set_gradient_accumulation_boundary(
                    is_last and cell.accumulation == "by hand"
                )
            call = engine.module if cell.loss == "from the module" else engine
            loss = job.loss_of(cell, call, engine.module, batch, engine.device)
            if cell.accumulation == "two losses":
                engine.backward(loss / 4, retain_graph=True)
                loss = loss * 0.75
            if cell.loss == "not scaled":
                engine.backward(loss / len(batches), scale_wrt_gas=False)
            else:
                engine.backward(loss * engine.gradient_accumulation_steps() / len(batches))
            if is_last and cell.accumulation == "by hand after backward":
                engine.set_gradient_accumulation_boundary(True)
            if is_last or cell.accumulation == "three":
                engine.step()
        if self.kept and engine.was_step_applied():
            self.kept.step()

    def weights(self):
        import deepspeed

        found = {}
        for name, param in self.engine.module.named_parameters(remove_duplicate=False):
            with deepspeed.zero.GatheredParameters(param):
                found[name] = param.detach().float().cpu().clone()
        return found


def resumed(run, folder):
    cell, saved = run.cell, str(folder / "saved")
    if cell.resume in job.WITHOUT_FILES:
        weights, start = run.weights(), None
        if cell.resume == "one value through .data":
            start = run.weights()
            start["head.weight"][1, 1] += 1
        is_put_back = cell.resume == "put back after a save"
        run = Run(cell, folder / "second", seed=1, start=weights if is_put_back else start)
        if is_put_back:  # as an app does that saves a moving average of its weights
            load_weights(run.engine.module, job.Model(cell, seed=2).state_dict(), "through .data")
            run.engine.save_checkpoint(saved)
        load_weights(run.engine.module, weights, cell.resume)
        return run
    kept = run.kept and run.kept.state_dict()
    run.engine.save_checkpoint(saved, "wanted", client_state={"kept": kept})
    run.step(job.STEPS - 1)
    run.engine.save_checkpoint(saved, "later")
    if cell.resume != "rewind":
        run = Run(job.after_resume(cell), folder / "second", seed=1)
    how = {
        "no optimizer": {"load_optimizer_states": False, "load_lr_scheduler_states": False},
        "other groups": {"load_optimizer_states": False, "load_lr_scheduler_states": False},
        "module only": {"load_module_only": True},
    }.get(cell.resume, {})
    _, rest = run.engine.load_checkpoint(saved, "wanted", **how)
    if kept and not how:
        run.kept.load_state_dict(rest["kept"])
    return run


def check(cell, folder):
    """Raises unless the cell trains to the reference's weights."""
    from _deepwheel.native import library

    calls, run = library.info().optimizer_calls, Run(cell, folder, seed=0)
    for step in range(job.STEPS):
        if step == job.STEPS_BEFORE_RESUME and cell.resume != "none":
            run = resumed(run, folder)
        run.step(step)
    actual, (before, expected) = run.weights(), plain.train(cell)
    if cell.optimizer.startswith(("config", "ours")):
        assert library.info().optimizer_calls > calls, "Our kernels did not run."
    dtype = job.dtype_of(cell)
    for name, weight in expected.items():
        error, change = (actual[name] - weight).norm(), (weight - before[name]).norm()
        rounding = torch.finfo(dtype).eps / 2 * weight.norm() if change else 0
        assert error <= LIMITS[dtype] * change + rounding, f"{name} is {error / change:.2%} off"


def is_possible(cell):
    """Before 0.13 DeepSpeed has no format for an optimizer's state on disk."""
    saves = cell.resume not in ("none", *job.WITHOUT_FILES)
    return not (saves and "nvme" in cell.offloads and is_release("<0.13"))


@contextlib.contextmanager
def swapping_small_tensors():
    """Lowers the size below which DeepSpeed keeps a tensor in memory, so that ours go to disk."""
    import deepspeed  # noqa: F401

    with contextlib.ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            for constant in ("MIN_AIO_BYTES", "MIN_SWAPPABLE_BYTES"):
                if ".swap_tensor." in name and hasattr(module, constant):
                    patches.enter_context(mock.patch.object(module, constant, SMALLEST_SWAP))
        yield


def failure_of(cell, folder):
    """Returns the traceback of what is wrong with a cell, or None."""
    try:
        with swapping_small_tensors():
            check(cell, folder)
    except Exception:
        return traceback.format_exc()
    return None


def as_one_rank(cells, folder, rank):
    """Checks cells that have the same number of ranks. Returns what is wrong with each."""
    sys.modules["transformers"] = None  # Older releases would spend seconds importing it.
    import deepspeed

    ranks, failures = cells[0].ranks, {}
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0")  # There is one GPU.
    deepspeed.init_distributed(
        # nccl refuses two ranks on one GPU.
        "deepwheel" if os.environ["DS_ACCELERATOR"] == "cuda" else "gloo",
        auto_mpi_discovery=False,
        init_method=(folder / f"rendezvous{ranks}").as_uri(),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(minutes=2),
    )
    for index, cell in enumerate(filter(is_possible, cells)):
        gc.freeze()  # DeepSpeed collects garbage many times for each engine.
        if failure := failure_of(cell, folder / f"{ranks}-{index}"):
            failures[str(cell)] = failure
            if ranks > 1:  # The other rank may be waiting in this cell.
                break
    return failures


def require_right(cells, folder, **where):
    """Checks cells in fresh processes. `where` may give a `path` and environment variables."""

    def run(chosen, rank):
        return in_fresh_process(as_one_rank, chosen, folder, rank, OMP_NUM_THREADS="1", **where)

    failures = []
    for ranks in sorted({cell.ranks for cell in cells}):
        chosen = [cell for cell in cells if cell.ranks == ranks]
        with ThreadPoolExecutor(ranks) as pool:
            for found in pool.map(run, [chosen] * ranks, range(ranks)):
                failures += [f"{cell}\n{failure}" for cell, failure in found.items()]
    assert not failures, "\n".join(failures)
