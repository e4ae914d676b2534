"""The backend under test."""

from collections.abc import Mapping
from typing import Any

import attrs

from ifrt_py import Client, get_client
from ifrt_py.backend import Conformance, Gap, registry
from ifrt_py.testing.report import CaseId


@attrs.frozen
class Subject:
    """A backend by name, and how thoroughly to test it."""

    name: str
    quick: bool = False
    creation_options: Mapping[str, Any] = attrs.field(factory=dict, hash=False)

    @property
    def declared(self) -> Conformance:
        """What the backend says of itself."""
        return registry.find(self.name).conformance

    def client(self, **creation_options: Any) -> Client:
        """A new client, so that no test sees what another left behind."""
        return get_client(self.name, **{**self.creation_options, **creation_options})

    def gap(self, test: CaseId) -> Gap | None:
        """The first declared gap that covers `test`."""
        return next((gap for gap in self.declared.gaps if gap.covers(*test)), None)
