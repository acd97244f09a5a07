"""Mutated headers, indexes and JSON are either refused, or read as the safetensors package and `json` read them."""

import json
import posixpath

import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyops import stream_weights
from pyops.loader import CheckpointError, _json
from tests.loader.support import assert_same, save, save_raw

HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]},
    "b": {"dtype": "BF16", "shape": [0, 3], "data_offsets": [16, 16]},
    "c": {"dtype": "I16", "shape": [], "data_offsets": [16, 18]},
    "d": {"dtype": "U8", "shape": [4], "data_offsets": [18, 22]},
}
DATA = bytes(range(22))
SHARDS = {
    "a.safetensors": {"u": torch.tensor([1]), "v": torch.tensor([2])},
    "b.safetensors": {"v": torch.tensor([3]), "w": torch.tensor([4])},
}
INDEX = {"metadata": {"total_size": 24}, "weight_map": {"u": "a.safetensors", "v": "b.safetensors"}}

WORDS = [*HEADER, *HEADER["a"], *SHARDS, "./a.safetensors", "../a.safetensors", "w", "I32", "F16", "I8", "F4", "\ud800"]
TOKENS = [b"", b" ", b"\0", b"\xff", b"\\u0061", b"\\ud800", b"1e9", b"null", *(bytes([c]) for c in b'"\\[]{},:-.0124')]

texts = st.sampled_from(WORDS) | st.text('"\\[]{},:aé🌶', max_size=6)
numbers = st.integers(-1, 24) | st.sampled_from([2**31, 2**63 - 1, 2**63, 2**64, 2.0])
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@st.composite
def with_bytes_changed(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 3))):
        position = draw(st.integers(0, len(data)))
        data[position : position + draw(st.integers(0, 2))] = draw(st.sampled_from(TOKENS) | st.binary(max_size=2))
    return bytes(data)


@st.composite
def with_structure_changed(draw, value):
    """One part, at any depth, is replaced, dropped or renamed."""
    if not value or not isinstance(value, dict | list):
        return draw(numbers | texts | values)
    pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
    position = draw(st.integers(0, len(pairs) - 1))
    key, item = pairs[position]
    deeper = with_structure_changed(item).map(lambda changed: [(key, changed)])
    here = st.lists(st.tuples(st.just(key) | texts, st.just(item) | values), max_size=2)
    pairs[position : position + 1] = draw(deeper | here)
    return dict(pairs) if isinstance(value, dict) else [item for _, item in pairs]


def mutants(value):
    restructured = with_structure_changed(value).map(lambda changed: json.dumps(changed).encode())
    return restructured | with_bytes_changed(json.dumps(value).encode())


def loaded(source):
    """None if it is refused, which only the call may do."""
    try:
        stream = stream_weights(source)
    except CheckpointError as error:
        assert str(source.parent) in str(error)
        return None
    return list(stream)


def check_file(path):
    if (tensors := loaded(path)) is not None:
        with safetensors.safe_open(path, "pt") as file:
            assert_same(tensors, {name: file.get_tensor(name) for name in file.offset_keys()})
    return tensors is not None


def check_index(path):
    if (tensors := loaded(path)) is not None:
        weight_map = json.loads(path.read_bytes())["weight_map"]
        files = {name: posixpath.normpath(file.replace("\\", "/")) for name, file in weight_map.items()}
        assert_same(tensors, {name: SHARDS[file][name] for name, file in files.items()})
    return tensors is not None


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@settings(max_examples=500)
@given(mutants(HEADER))
def test_a_mutated_header_is_refused_or_read_as_the_library_reads_it(tmp_path, header):
    check_file(save_raw(tmp_path / "model.safetensors", header, DATA))


def test_a_flipped_bit_is_refused_or_read_as_the_library_reads_it(tmp_path):
    path = save_raw(tmp_path / "model.safetensors", HEADER, DATA)
    assert check_file(path)
    original = path.read_bytes()
    for bit in range(8 * (len(original) - len(DATA))):
        path.write_bytes((int.from_bytes(original, "little") ^ 1 << bit).to_bytes(len(original), "little"))
        check_file(path)


@settings(max_examples=300)
@given(mutants(INDEX))
def test_a_mutated_index_is_refused_or_read_as_json_reads_it(tmp_path, text):
    for name, tensors in SHARDS.items():
        save(tmp_path / name, tensors)
    (path := tmp_path / "model.safetensors.index.json").write_bytes(text)
    assert check_index(path) or text != json.dumps(INDEX).encode()


@settings(max_examples=300)
@given(st.dictionaries(texts, values).flatmap(lambda value: with_bytes_changed(json.dumps(value).encode())))
def test_mutated_json_is_read_as_json_reads_it(text):
    try:
        expected = json.loads(text.decode())
    except ValueError:
        expected = None
    try:
        assert _json.parse_object(text, "utf-8") == expected
    except ValueError:
        assert not isinstance(expected, dict)


@settings(max_examples=200)
@given(values)
def test_the_depth_limit_is_exact_whatever_strings_hold(value):
    while depth_of(value) < _json._MAX_DEPTH - 1:
        value = [value]
    assert _json.parse_object(json.dumps({"\\": value}).encode()) == {"\\": value}
    with pytest.raises(ValueError, match="nested deeper"):
        _json.parse_object(json.dumps({"\\": [value]}).encode())
