"""The SegNet example."""

import re
import sys

import numpy as np
import pytest
from needs import need_module


@pytest.fixture
def segnet():
    need_module("PIL")
    return need_module("segnet")


def test_both_precisions_segment_the_scene_and_are_drawn(segnet, engine, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["segnet.py", f"--engine={engine}", f"--output={tmp_path / 'out.png'}"])
    segnet.main()

    printed = capsys.readouterr().out
    assert f"uint8 on {engine}" in printed
    floats, integers, agreement = map(float, re.findall(r"([\d.]+)%", printed))
    assert min(floats, integers) > 95
    assert agreement > 99
    with segnet.Image.open(tmp_path / "out.png") as picture:
        for panel in np.array_split(np.asarray(picture), 3, axis=1)[1:]:
            assert all((panel == colour).all(-1).mean() > 0.02 for colour in segnet.COLOURS)
