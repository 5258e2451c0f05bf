import pytest

import hipgraph as hg


@pytest.fixture
def g():
    return hg.Graph(io_data_type="float")
