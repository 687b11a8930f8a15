"""A storage that shrinks after a first call is noticed by everything that remembers tensors."""

import pytest
import torch
import torch.distributed as dist
from _deepwheel.native import extents, objects
from _deepwheel.native.optimizers import parameter_table

from ..inference import models
from ..layers.bert import make_layer
from ..optimizers.kinds import CPU_KINDS, FUSED_KINDS, parameter
from ..support.processes import in_fresh_process
from .views import bytes_needed, is_refused, shrunk


def come_back_smaller(tensor):
    """Frees the storage first, so that the allocator may give it the same address again."""
    tensor.untyped_storage().resize_(0)
    shrunk(tensor)


def test_the_check_is_exact():
    for view in (
        lambda flat: flat[3:],
        lambda flat: flat[1::7],
        lambda flat: flat.view(6, 10)[1:5, 2:9].t(),
        lambda flat: flat[4].expand(1000, 1000),
    ):
        tensor = shrunk(view(torch.ones(60, dtype=torch.float16)), missing=0)
        extents.check_extent("it", tensor)
        assert is_refused(lambda: extents.check_extent("it", shrunk(tensor)))  # noqa: B023


@pytest.mark.by_system
def test_the_library_checks_the_storages_of_a_step_itself(monkeypatch):
    if torch.__version__ < "2.14":
        pytest.skip("This torch has no C interface for that.")
    monkeypatch.delattr(parameter_table, "_all_fit")
    optimizer = CPU_KINDS[0].make([weight := parameter(9)])
    optimizer.step()
    come_back_smaller(weight)
    was_refused = is_refused(optimizer.step)
    assert was_refused


@pytest.mark.parametrize("missing", [None, "storage_api", "dlpack_api"])
@pytest.mark.parametrize("kind", CPU_KINDS + FUSED_KINDS, ids=lambda kind: kind.name)
def test_a_step_changes_nothing(kind, missing, monkeypatch):
    if missing:  # as in an older torch
        monkeypatch.setattr(objects, missing, lambda: b"" if missing == "storage_api" else None)
    first, last = parameter(9), torch.nn.Parameter(torch.ones(50, dtype=torch.bfloat16)[7:])
    last.grad = torch.ones_like(last)
    optimizer = kind.make([first, last])
    optimizer.step()
    moment = optimizer.state[last]["exp_avg" if "lion" in kind.name else "exp_avg_sq"]
    for tensor in (last, last.grad, moment):
        before, size = first.clone(), bytes_needed(tensor)
        come_back_smaller(tensor)
        was_refused = is_refused(optimizer.step)
        tensor.untyped_storage().resize_(size)
        assert was_refused
        assert torch.equal(first, before)
        assert optimizer.state[first]["step"] == 1


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_an_injected_layers_weights_and_cache(family):
    plain, ours = models.both(family)
    prompt, new = models.tokens(2, 3), models.tokens(2, 1)
    expected = plain(torch.cat([prompt, new], 1)).logits[:, -1:]
    for name, weight in models.layers_of(ours).named_parameters():
        cache, values, size = models.step(ours, prompt)[1], weight.clone(), bytes_needed(weight)
        come_back_smaller(weight)
        was_refused = is_refused(lambda: models.step(ours, new, cache))  # noqa: B023
        weight.untyped_storage().resize_(size)
        weight.copy_(values)
        assert was_refused, name

    for layer in (0, 1):
        cache = models.step(ours, prompt)[1]
        shrunk(models.pairs_in(cache)[-1][1], missing=0)  # Only the buffer's spare capacity goes.
        models.assert_close(models.step(ours, new, cache)[0], expected)
        come_back_smaller(models.pairs_in(cache)[layer][1])
        was_refused = is_refused(lambda: models.step(ours, new, cache))  # noqa: B023
        assert was_refused


def test_the_training_layers_saved_tensors():
    layer, saved = make_layer(), []
    x = torch.ones(1, 5, 24, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: saved.append(each.clone()) or len(saved) - 1, saved.__getitem__
    ):
        loss = layer(x).sum()
    for position, tensor in enumerate(saved):
        saved[position] = shrunk(tensor.clone())
        was_refused = is_refused(lambda: loss.backward(retain_graph=True))
        saved[position] = tensor
        assert was_refused, position


def refuse_in_collectives():
    import deepspeed

    deepspeed.init_distributed("deepwheel")
    calls = [
        lambda a, b: (dist.all_reduce(a), dist.reduce(b, 0)),
        lambda a, b: (dist.broadcast(a, 0), dist.scatter(a, [b])),
        lambda a, b: dist.all_gather([a], b),
        lambda a, b: dist.reduce_scatter(a, [b]),
        *(dist.all_gather_into_tensor, dist.reduce_scatter_tensor, dist.all_to_all_single),
    ]
    for number, call in enumerate(calls):
        for position in (0, 1):
            pair = [torch.ones(3, 5), torch.ones(5, 3).t()]
            shrunk(pair[position])
            was_refused = is_refused(lambda: call(*pair))  # noqa: B023
            assert was_refused, (number, position)


def test_collectives():
    in_fresh_process(refuse_in_collectives)
