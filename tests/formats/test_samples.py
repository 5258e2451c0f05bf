"""Other people's files, and flatc, as oracles for the description of the tables."""

import json

import pytest

import hipgraph as hg
from hipgraph.formats import binary_reader, binary_writer, fbs, json_dialect, tables


def plain(record):
    return json.loads(json.dumps(record, default=list))


def without_empties(value):
    """An empty string or vector is the same as a missing one."""
    if isinstance(value, dict):
        return {key: without_empties(item) for key, item in value.items() if item not in ("", [])}
    return [without_empties(item) for item in value] if isinstance(value, list) else value


def same(first, second):
    return without_empties(plain(first)) == without_empties(plain(second))


def six_decimals(document):
    """Old versions of flatc print no more."""
    return json.loads(json.dumps(document), parse_float=lambda text: round(float(text), 6))


@pytest.fixture
def binaries(test_data):
    paths = sorted((test_data / "hipdnn/binary").glob("*.bin"))
    assert paths
    return [(p.name, p.read_bytes(), json.loads(p.with_suffix(".flatc.json").read_bytes())) for p in paths]


@pytest.fixture
def graphs(test_data):
    paths = sorted((test_data / "hipdnn/graphs").glob("*.json"))
    assert paths
    return paths


def test_schemas_are_current(request):
    folder = request.config.rootpath / "schemas"
    found = {path.name: path.read_text() for path in folder.glob("*.fbs")}
    assert found == fbs.schemas(), "run: python -m hipgraph.formats.fbs schemas"


def test_binaries_decode_as_flatc_decoded_them(binaries):
    for name, buffer, expected in binaries:
        assert plain(binary_reader.read(buffer)) == expected, name


def test_binaries_survive_both_writers(binaries):
    for name, buffer, expected in binaries:
        record = binary_reader.read(buffer)
        assert same(binary_reader.read(binary_writer.write(record)), expected), name
        assert same(json_dialect.read(json_dialect.write(record)), expected), name


def test_flatc_reads_what_we_write(binaries, flatc):
    for name, buffer, expected in binaries:
        decoded = flatc.decode(binary_writer.write(binary_reader.read(buffer)))
        assert same(six_decimals(decoded), six_decimals(expected)), name


def test_we_read_what_flatc_writes(binaries, flatc):
    for name, _, expected in binaries:
        assert plain(binary_reader.read(flatc.encode(expected))) == expected, name


def test_flatc_carries_a_graph_of_every_op(every_op, flatc):
    record = plain(binary_reader.read(every_op.to_binary()))
    assert six_decimals(flatc.decode(every_op.to_binary())) == six_decimals(record)
    assert hg.load(flatc.encode(record)).to_json() == every_op.to_json()


def test_json_samples_are_written_back_with_all_that_they_said(graphs):
    def contains(ours, theirs):
        if isinstance(theirs, dict):  # some samples repeat their uids in objects that hipDNN passes over
            return all(contains(ours[k], v) for k, v in theirs.items() if k in ours or k not in ("inputs", "outputs"))
        if isinstance(theirs, list):
            return all(contains(*pair) for pair in zip(ours, theirs, strict=True))
        if isinstance(theirs, float):
            return ours == pytest.approx(theirs, rel=2**-24, abs=0)  # the rounding to float32
        return ours == theirs or (theirs, ours) == ("UNSET", "unset")

    for path in graphs:
        binary = binary_writer.write(json_dialect.read(path.read_bytes()))
        written = json.loads(json_dialect.write(binary_reader.read(binary)))
        assert contains(written, json.loads(path.read_bytes())), path.name


def test_samples_load_unchanged_and_survive_json_to_binary_to_json(binaries, graphs):
    samples = [(name, buffer, binary_reader.read(buffer)) for name, buffer, _ in binaries]
    samples += [(path.name, path.read_bytes(), json_dialect.read(path.read_bytes())) for path in graphs]
    for name, buffer, record in samples:
        graph = hg.load(buffer)
        if name.startswith("bundle"):  # it names no version, and its ragged multipliers need one
            record["min_required_engine_api_version"] = {"major": 1, "minor": 4, "patch": 0}
        assert graph.to_json().encode() == json_dialect.write(record), name
        assert same(binary_reader.read(graph.to_binary()), record), name
        assert hg.load(hg.load(graph.to_json().encode()).to_binary()).to_json() == graph.to_json(), name


def test_samples_are_valid_unless_they_set_every_field_at_once(test_data, binaries, graphs):
    errors = {}
    for path in [*graphs, *(test_data / "hipdnn/binary" / name for name, _, _ in binaries)]:
        try:
            hg.load(path).validate()
        except hg.InvalidGraphError as error:
            errors[path.name] = str(error)
    assert list(errors) == ["sdpa_all_fields.bin"], errors


def test_scalars_of_each_kind_have_their_values(test_data):
    values = {t.name: t.value for t in hg.load(test_data / "hipdnn/binary/scalars_by_value.bin").tensors}
    expected = {"f16": -2.25, "fp8_one": 1.0, "u8": 200, "i8_minus_3": -3, "i64": -(2**53) - 1, "runtime": None}
    assert {name: values[name] for name in expected} == expected


def test_the_sample_container_holds_an_empty_graph(test_data):
    graph = hg.load(test_data / "hipdnn/binary/other/container.bin")
    assert (graph.nodes, graph.min_required_engine_api_version) == ([], (1, 0, 0))


def test_a_container_with_a_plan_gives_its_graph(every_op, flatc):
    buffer = flatc.encode({"graph_blob": list(every_op.to_binary()), "plan_blob": [1, 2, 3]}, "container.fbs")
    assert buffer[4:8] == tables.CONTAINER_IDENTIFIER
    assert hg.load(buffer).to_json() == every_op.to_json()
    with pytest.raises(hg.FormatError, match="not a readable hipDNN graph"):
        hg.load(flatc.encode({"plan_blob": [1]}, "container.fbs"))


@pytest.mark.parametrize("name", ["engine_details.bin", "engine_config.bin"])
def test_other_root_tables_are_refused(test_data, name):
    with pytest.raises(hg.FormatError, match="not a readable hipDNN graph"):
        hg.load(test_data / "hipdnn/binary/other" / name)
