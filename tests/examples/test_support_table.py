"""The support table says what the engines say."""

import pytest
from needs import need

import hipgraph as hg
from hipgraph import ops
from scripts import support_table


def test_it_has_a_row_for_every_op():
    shown = {type(next(support_table.views(sample))[1].nodes[0].op) for sample in support_table.SAMPLES}
    assert shown == {c for c in vars(ops).values() if isinstance(c, type) and issubclass(c, ops.Op)} - {
        ops.Op,
        ops.VendorOp,
    }


@pytest.mark.parametrize("engine", ["opencl"], indirect=True)
def test_it_is_current(request, engine):
    statuses = {status.name: status for status in hg.engines()}
    need("cupy" in statuses, "the CuPy provider is not installed")
    need("cpu" in [device.id for device in statuses[engine].devices], "OpenCL has no CPU device")
    stored = (request.config.rootpath / "docs/support.md").read_text("utf-8")
    assert stored == support_table.page(), "run: python scripts/support_table.py > docs/support.md"
