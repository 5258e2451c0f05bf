"""A pytest plugin that keeps every test function, and a sample of its parameters."""

from collections import Counter


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, help="run one in so many of a test's cases on each engine")


def pytest_collection_modifyitems(config, items):
    seen, kept = Counter(), []
    for item in items:
        engine = item.callspec.params.get("engine") if hasattr(item, "callspec") else None
        key = item.nodeid.partition("[")[0], str(engine)
        if seen[key] % config.option.one_in == 0:
            kept.append(item)
        seen[key] += 1
    items[:] = kept
