"""A DataFrame is a request."""

import numpy as np
import pytest
from support import onnx_models
from support.needs import package
from support.onnx_models import build, node

from asyncnnfw import InputError, sync

pd = package("pandas")


@pytest.fixture(scope="module")
def matrix():
    with sync.open_session(onnx_models.identity(shape=("n", 3))) as session:
        yield session


@pytest.fixture(scope="module", params=[("n", 1), ("n",)], ids=["columns", "vectors"])
def by_name(request):
    spec = np.float32, request.param
    model = build([node("Sub", "a b", "y")], {"a": spec, "b": spec}, {"y": spec})
    with sync.open_session(model) as session:
        yield session


def test_columns_go_to_the_inputs_of_their_names(by_name):
    frame = pd.DataFrame({"b": [1, 2], "a": [10.5, 20.5]}, index=[7, 3])
    assert by_name.run(frame)[0].ravel().tolist() == [9.5, 18.5]


@pytest.mark.parametrize(
    ("names", "message"),
    [("a", "lacks 'b'"), ("abc", "no input 'c'"), ("aab", "several columns called 'a'")],
)
def test_columns_that_do_not_match_are_named(by_name, names, message):
    with pytest.raises(InputError, match=message):
        by_name.run(pd.DataFrame([range(len(names))], columns=list(names)))


def test_columns_of_text_go_by_name_or_as_a_matrix():
    frame = pd.DataFrame({"city": ["Oslo", "Köln"], "size": [2, 3]})
    specs = {"size": ["n", 1], "city": (str, ["n", 1])}
    nodes = [node("Identity", name, f"{name}_out") for name in specs]
    model = build(nodes, specs, {f"{name}_out": spec for name, spec in specs.items()})
    with sync.open_session(model) as session:
        assert [y.tolist() for y in session.run(frame)] == [[[2], [3]], [["Oslo"], ["Köln"]]]
        with pytest.raises(InputError, match="fill any missing values"):
            session.run(frame.assign(city=["Oslo", None]))
    with sync.open_session(onnx_models.identity(str, ("n", 2))) as session:
        assert session.run(frame.astype(str))[0].tolist() == [["Oslo", "2"], ["Köln", "3"]]


def test_a_lone_input_takes_the_frame_as_a_matrix(matrix):
    plain = pd.DataFrame(np.arange(6.0).reshape(2, 3))
    assert matrix.run(plain)[0].tolist() == [[0, 1, 2], [3, 4, 5]]
    mixed = pd.DataFrame({"x": [0.5], "flag": [True], "count": pd.array([3], "Int64")})
    for request in (mixed, [mixed], {matrix.inputs[0].name: mixed}):
        assert matrix.run(request)[0].tolist() == [[0.5, 1, 3]]


def test_a_matrix_of_the_wrong_kind_or_width_is_refused(matrix):
    with pytest.raises(InputError, match="column 'city' has"):
        matrix.run(pd.DataFrame({"x": [0.5], "y": [1], "city": ["Oslo"]}))
    with pytest.raises(InputError, match=r"needs shape \(n, 3\), got \(1, 2\)"):
        matrix.run(pd.DataFrame({"a": [0.5], "b": [1]}))
