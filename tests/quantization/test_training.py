from concurrent.futures import ThreadPoolExecutor

import pytest
from deepspeed.linear import LoRAConfig, OptimizedLinear

from ..inference.models import plain_model
from ..support.processes import in_fresh_process
from ..training.runs import CUDA_BACKEND
from . import runs

pytestmark = pytest.mark.by_release


@pytest.mark.by_system
def test_one_rank_follows_plain_torch_and_resumes(tmp_path):
    in_fresh_process(runs.on_one_rank, tmp_path, DS_ACCELERATOR="cpu")


@pytest.mark.cuda
def test_one_rank_on_cuda(tmp_path):
    in_fresh_process(runs.on_one_rank, tmp_path, CUDA_BACKEND, DS_ACCELERATOR="cuda")


def test_two_ranks_share_the_base(tmp_path):
    plain_model("llama").save_pretrained(tmp_path / "model")

    def run(rank):
        in_fresh_process(
            runs.on_one_of_two_ranks, tmp_path, rank, DS_ACCELERATOR="cpu", LOCAL_SIZE="1"
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))


def test_sharding_needs_its_ranks():
    with pytest.raises(ValueError, match="base_weight_sharding is 2, but"):
        OptimizedLinear(8, 8, lora_config=LoRAConfig(base_weight_sharding=2))
