"""`put` keeps a tree's containers, and gives each part its place."""

import collections

import jax
import numpy as np
import pytest

import ifrt_py as ifrt

X = np.ones(2, np.float32)
Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("name", ["cpu", "reference", "onnxruntime"])
def test_each_kind_of_container_comes_back_with_arrays_of_the_client(name):
    tree = {"b": [X, None], "a": Pair(X, (1, collections.OrderedDict(z=X, y={"w": X})))}
    with ifrt.get_client(name) as client:
        placed = client.put(tree)
        assert jax.tree.structure(placed) == jax.tree.structure(tree) and list(placed) == ["b", "a"]
        assert all(isinstance(leaf, ifrt.Array) for leaf in jax.tree.leaves(placed))
        with pytest.raises(ifrt.InvalidArgumentError, match=r"value\['a'\]\.second\[0\] should be"):
            client.put({"a": Pair(X, ["text"])})


def test_places_that_do_not_match_the_parts_are_refused(client):
    device = client.devices[0]
    assert set(client.put({"a": X, "b": [X]}, {"a": device, "b": device})) == {"a", "b"}
    with pytest.raises(ifrt.InvalidArgumentError, match=r"parts \['a', 'b'\].*given for \['a'\]"):
        client.put({"a": X, "b": X}, {"a": device})
