"""ZenFlow's overlap_step through the engine, against plain torch."""

import copy
import threading

import pytest
import torch

from ..support.releases import is_release
from .networks import Network, assert_moved_alike, batch, groups_of, train, weights_of
from .zenflow_runs import CLIP, SETTINGS, USUAL, important, zenflow_engine

STEPS = 13
SAVED_AT = 6  # With the usual intervals, the step before it starts an update, and it selects.
OVERLAP = {**USUAL, "overlap_step": True}
RUNS = {
    "stage 1": ({"stage": 1}, {"update_interval": 1}, {"parts": 2}),
    "stage 2": ({"stage": 2}, {"full_warm_up_rounds": 2}, {}),
    "stage 3": ({"stage": 3, "sub_group_size": 100}, {}, {}),
}


def slowing(optimizer):
    """Gives every step a learning rate of its own."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)


def reference(zenflow, delayed_until=STEPS):
    """Returns the weights, and the optimizer of the updates. Each optimizer has its own network."""
    network = Network()
    copies = [copy.deepcopy(network) for _ in range(2)]
    slow, fast = (torch.optim.AdamW(groups_of(each), **SETTINGS) for each in copies)
    rates = [group["lr"] for group in slow.param_groups]
    weights, rare, often = (
        [each for each in net.parameters() if each.requires_grad] for net in (network, *copies)
    )
    warm, select = zenflow.get("full_warm_up_rounds", 0), zenflow["select_interval"]
    waiting, masks, owed = [], [torch.tensor(False)] * len(weights), [0] * len(weights)

    def changes(optimizer, own, grads):
        for group, rate in zip(optimizer.param_groups, rates):
            group["lr"] = rate * 0.9**step
        for weight, each, grad in zip(weights, own, grads):
            each.data, each.grad = weight.data.clone(), grad
        optimizer.step()
        return [each.data - weight.data for weight, each in zip(weights, own)]

    def add(parts):
        for weight, part in zip(weights, parts):
            weight.data += part

    for step in range(STEPS):
        network.zero_grad()
        network(batch(step)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), CLIP)
        waiting.append(grads := [each.grad.clone() for each in weights])
        if step == warm or (step > warm and step % select == 0):
            fast.load_state_dict(copy.deepcopy(slow.state_dict()))
            masks = [important(grad, zenflow["topk_ratio"]) for grad in grads]
        is_due = (step + 1 - warm) % zenflow["update_interval"] == 0 or (step + 1) % select == 0
        if step < warm or is_due:
            add(owed)
            means = [sum(each) / len(each) for each in zip(*waiting)]
            owed = [each * ~mask for each, mask in zip(changes(slow, rare, means), masks)]
            waiting = []
            if not warm <= step < delayed_until:
                add(owed)
                owed = [0] * len(weights)
        add([each * mask for each, mask in zip(changes(fast, often, grads), masks)])
    return network.state_dict(), slow.state[copies[0].middle.weight]


def overlapping(zero=None, zenflow=(), **options):
    engine = zenflow_engine(zero or {"stage": 2}, {**OVERLAP, **dict(zenflow)}, **options)
    engine.lr_scheduler = slowing(engine.basic_optimizer)
    return engine


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def follow_and_resume(folder, zero, zenflow, options):
    from deepspeed.utils import safe_get_full_optimizer_state
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    expected, moments = reference({**OVERLAP, **zenflow})
    engine = overlapping(zero, zenflow, **options)
    unsaved = train(engine, range(STEPS))
    assert_moved_alike(unsaved, expected, 1e-3)
    engine.save_checkpoint(str(folder / "end"))
    mean = safe_get_full_optimizer_state(engine.module.middle.weight, "exp_avg")
    torch.testing.assert_close(mean.cpu(), moments["exp_avg"], rtol=1e-3, atol=1e-6)

    first = overlapping(zero, zenflow, **options)
    held = train(first, range(SAVED_AT))
    first.save_checkpoint(str(folder))
    torch.distributed.barrier()
    assert_same(get_fp32_state_dict_from_zero_checkpoint(str(folder)), held)
    assert_same(train(first, range(SAVED_AT, STEPS)), unsaved)

    # One engine is new, and the other has an update of its own in flight.
    for each in (overlapping(zero, zenflow, seed=1, **options), first):
        each.load_checkpoint(str(folder))
        assert_same(train(each, range(SAVED_AT, STEPS)), unsaved)

    plain = overlapping(zero, {**zenflow, "overlap_step": False}, **options)
    plain.load_checkpoint(str(folder))
    expected, _ = reference({**OVERLAP, **zenflow}, delayed_until=SAVED_AT)
    assert_moved_alike(train(plain, range(SAVED_AT, STEPS)), expected, 1e-3)


def follow_and_resume_briefly(folder, zero, zenflow, options):
    """Takes fewer steps, for ranks that wait for each other at every one."""
    first, second = (overlapping(zero, zenflow, **options) for _ in range(2))
    train(first, range(SAVED_AT))
    first.save_checkpoint(str(folder))
    got = train(first, range(SAVED_AT, STEPS))
    assert_moved_alike(got, reference({**OVERLAP, **zenflow})[0], 1e-3)
    second.load_checkpoint(str(folder))
    assert_same(train(second, range(SAVED_AT, STEPS)), got)


def follow_all(folder, names):
    for name in names:
        print("overlap_step:", name)
        follow_and_resume(folder / name, *RUNS[name])


class Watched(torch.optim.AdamW):
    """Calls `in_worker` before each step that is not on the main thread."""

    def __init__(self, groups, in_worker):
        super().__init__(groups, **SETTINGS)
        self.in_worker = in_worker

    def step(self, closure=None):
        if threading.current_thread() is not threading.main_thread():
            self.in_worker()
        return super().step(closure)


def watched(in_worker, zenflow=()):
    return overlapping(zenflow=zenflow, optimizer=lambda groups: Watched(groups, in_worker))


def train_while_the_worker_is_held(folder):
    has_begun, may_go_on, threads = threading.Event(), threading.Event(), {}

    def hold():
        has_begun.set()
        assert may_go_on.wait(60), "training waited for the worker"
        threads[threading.current_thread()] = torch.get_num_threads()

    own = torch.get_num_threads()
    torch.set_num_threads(4)
    has_share = is_release(">=0.18")
    engine = watched(hold, {"pt_reserved_cores_perc": 0.7} if has_share else {})
    train(engine, range(3))
    assert has_begun.wait(60)
    train(engine, range(3, 5))  # The learning rate falls meanwhile.
    assert not threads
    may_go_on.set()
    assert_moved_alike(train(engine, range(5, STEPS)), reference(OVERLAP)[0], 1e-3)
    ((thread, count),) = threads.items()
    assert (count, torch.get_num_threads()) == (1 if has_share else 2, 4)
    engine.destroy()
    assert not thread.is_alive()
    torch.set_num_threads(own)


def recover_from_a_failure(folder):
    errors = []

    def fail():
        if errors:
            raise errors.pop()

    engine = watched(fail)
    train(engine, range(2))
    engine.save_checkpoint(str(folder))
    errors.append(MemoryError("no room"))
    train(engine, range(2, 5))
    with pytest.raises(RuntimeError, match=r"worker failed.*no room"):
        engine.optimizer.step()
    with pytest.raises(RuntimeError, match="worker failed"):
        engine.save_checkpoint(str(folder))
    engine.load_checkpoint(str(folder))
    assert_moved_alike(train(engine, range(2, STEPS)), reference(OVERLAP)[0], 1e-3)


def columns_moved(engine, step):
    before = weights_of(engine)["middle.weight"]
    return int((train(engine, [step])["middle.weight"] != before).any(0).sum())


def keep_a_change_for_an_idle_layer(folder):
    """The layer sits out step 5, at which one update lands and the next begins."""
    engine = overlapping(zenflow={"select_interval": 99})
    train(engine, range(5))
    bypass = engine.module.middle.register_forward_hook(lambda layer, inputs, output: inputs[0])
    assert columns_moved(engine, 5) == 0
    bypass.remove()
    assert [columns_moved(engine, step) for step in (6, 7, 8)] == [3, 3, 13]

    unused = overlapping(zenflow={"select_interval": 99})
    bypass = unused.module.middle.register_forward_hook(lambda layer, inputs, output: inputs[0])
    train(unused, range(3))
    bypass.remove()
    assert [columns_moved(unused, step) for step in (3, 4, 5)] == [3, 3, 3]


def keep_weights_that_are_set_meanwhile(folder):
    engine = overlapping(zenflow={"select_interval": 99})
    train(engine, range(3))
    engine.save_checkpoint(str(folder))
    with torch.no_grad():
        engine.module.middle.weight.fill_(0.5)
    assert (train(engine, range(3, 6))["middle.weight"] - 0.5).abs().max() < 0.1
    engine.load_checkpoint(str(folder), load_module_only=True)
    assert [columns_moved(engine, step) for step in (6, 7, 8)] == [3, 3, 3]


def load_a_checkpoint_from_before_the_worker(folder):
    plain = overlapping(zenflow={"overlap_step": False})
    train(plain, range(2))
    plain.save_checkpoint(str(folder))
    state = plain.basic_optimizer.state_dict()
    del state["zenflow"]["changes"]
    engine = overlapping()
    engine.load_checkpoint(str(folder))
    engine.basic_optimizer.load_state_dict(state)
    assert_moved_alike(train(engine, range(2, STEPS)), reference(OVERLAP)[0], 1e-3)


def resume_with_the_default_settings(folder):
    """The gradients then decide when to update."""
    first, second = (
        zenflow_engine({"stage": 2}, {"overlap_step": True}, dtype="bf16") for _ in range(2)
    )
    train(first, range(SAVED_AT))
    first.save_checkpoint(str(folder))
    second.load_checkpoint(str(folder))
    assert max(columns_moved(first, step) for step in range(SAVED_AT, STEPS)) == 13
    assert_same(train(second, range(SAVED_AT, STEPS)), weights_of(first))


def do_all(folder, *checks):
    for check in checks:
        print("overlap_step:", check.__name__)
        check(folder / check.__name__)
