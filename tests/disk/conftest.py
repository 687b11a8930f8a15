import pytest
from _deepwheel.native import library


@pytest.fixture
def aio():
    """The op, which the test must reach the library through."""
    from deepspeed.ops.op_builder import AsyncIOBuilder

    transfers = library.info().file_transfers
    yield AsyncIOBuilder().load()
    assert library.info().file_transfers > transfers


@pytest.fixture
def handle(aio):
    return aio.aio_handle(block_size=16384, queue_depth=4, intra_op_parallelism=2)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data"
