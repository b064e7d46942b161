import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="package")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory)
    yield ranks
    ranks.close()
