"""A request that brings more than its required inputs."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from asyncnnfw._tensors.dtypes import Array


class Values(list[Any]):
    """A request's required inputs in the model's order, and what else it brings."""

    optional: Mapping[str, object] = MappingProxyType({})
    """By name, since a reload may put them in another order."""
    state: Sequence[Array] = ()
    """The hidden state that a sequence has reached. Empty for the initial one."""
