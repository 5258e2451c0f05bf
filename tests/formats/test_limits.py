"""Input past a limit is refused before it is decoded. `python -m benchmarks.refusals` times that at full size."""

import json
import random

import pytest

import hipgraph as hg
from benchmarks.oversized import GRAPHS
from hipgraph.formats import binary_reader, json_dialect, json_limits, limits


def with_keys(**keys):
    return json.dumps(json.loads(hg.Graph().to_json()) | keys).encode()


@pytest.mark.parametrize("name", GRAPHS)
def test_past_a_limit_nothing_is_decoded(name, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 2**24 if "binary" in name or "tensors" in name else 2**22)
    if name == "JSON objects":
        monkeypatch.setattr(limits, "DECODED_BYTES", 2**23)
    make, message = GRAPHS[name]
    buffer = make()
    monkeypatch.delattr(binary_reader._Reader, "vtable")
    monkeypatch.delattr(json_dialect.json, "loads")
    with pytest.raises(hg.FormatError, match=message):
        hg.load(buffer)


def test_a_file_that_is_too_large_is_not_read(tmp_path):
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(hg.FormatError, match=f"the limit is {limits.FILE_BYTES}"):
        hg.load(tmp_path / "huge.bin")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_nesting_up_to_the_limit_is_read(encoding):
    def nested(depth):
        text = with_keys(name='[{"\\' * 200, comment="here").decode()
        return text.replace('"here"', "[" * (depth - 1) + "]" * (depth - 1)).encode(encoding)

    assert hg.load(nested(limits.NESTING)).name == '[{"\\' * 200
    with pytest.raises(hg.FormatError, match="nested too deeply"):
        hg.load(nested(limits.NESTING + 1))


def test_lists_are_measured_as_the_parser_would_wherever_a_chunk_ends(monkeypatch):
    rng = random.Random(0)

    def value(depth):
        if not depth or rng.random() < 0.5:
            return rng.choice([1, "", ",", "[", "}", [], {}])
        items = [value(depth - 1) for _ in range(rng.choice([1, 2, 32, 33, 40]))]
        return items if rng.random() < 0.7 else {f"]{number},": item for number, item in enumerate(items)}

    def lengths(item):
        children = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
        own = [len(item)] if isinstance(item, list) else []
        return own + [length for child in children for length in lengths(child)]

    for chunk in (37, 64, 1000, 2**18) * 3:
        monkeypatch.setattr(json_limits, "_CHUNK", chunk)
        document = [value(2) for _ in range(33)]
        found = [length for _, length in json_limits._long_lists(json.dumps(document).encode())]
        assert sorted(found) == sorted(length for length in lengths(document) if length > limits.RANK)


@pytest.mark.parametrize("write", [hg.Graph.to_binary, hg.Graph.to_json])
def test_what_could_not_be_loaded_is_not_written(write):
    g = hg.Graph()
    g.neg(g.tensor((1,) * (limits.RANK + 1), data_type="float"))
    with pytest.raises(hg.FormatError, match=f"the limit is {limits.RANK}"):
        write(g)


def test_nameless_tensors_that_share_the_longest_dims_stay_within_the_decoded_limit(reload):
    form = {"name": "", "data_type": "unset", "dims": [1] * limits.RANK, "strides": [1] * limits.RANK, "virtual": False}
    assert len(reload(hg.load(with_keys(tensors=[form | {"uid": uid} for uid in range(500)]))).tensors) == 500
