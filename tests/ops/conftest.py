"""Tests that need gigabytes are deselected unless HIPGRAPH_LARGE_TESTS=1. A skip would mean that a tool is missing."""

import os


def pytest_configure(config):
    config.addinivalue_line("markers", "large: needs gigabytes of memory, and HIPGRAPH_LARGE_TESTS=1")


def pytest_collection_modifyitems(config, items):
    large = [item for item in items if item.get_closest_marker("large")]
    if large and os.environ.get("HIPGRAPH_LARGE_TESTS") != "1":
        config.hook.pytest_deselected(items=large)
        items[:] = [item for item in items if item not in large]
