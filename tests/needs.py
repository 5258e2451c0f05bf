"""Skipping for lack of a device or tool."""

import importlib
import importlib.util
import os

import pytest


def is_required(kind):
    return kind in os.environ.get("HIPGRAPH_REQUIRE", "").split(",")


def need(is_met, reason, kind="tools"):
    if not is_met:
        if is_required(kind):
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)


def need_module(name, kind="tools"):
    need(importlib.util.find_spec(name), f"{name} is not installed", kind)
    return importlib.import_module(name)
