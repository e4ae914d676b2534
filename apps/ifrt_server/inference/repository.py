"""The served models by name, and the protocol's answers that need no run."""

from collections.abc import Iterable
from typing import Any

import ifrt_py as ifrt
from ifrt_server.inference.model import VERSION, Model


class Repository:
    """Each answer is the JSON of the HTTP route. gRPC's messages have the same fields."""

    def __init__(self, models: Iterable[Model]) -> None:
        self._models = {model.name: model for model in models}

    def find(self, name: str, version: str = "") -> Model:
        if name not in self._models:
            listed = ", ".join(list(self._models)[:16]) or "none"
            raise ifrt.NotFoundError(f"no model is named {name!r:.100}; this server has {listed}")
        if version not in ("", VERSION):
            raise ifrt.NotFoundError(f"{name} has only the version {VERSION}")
        return self._models[name]

    def has(self, name: str, version: str = "") -> bool:
        return name in self._models and version in ("", VERSION)

    def metadata(self) -> dict[str, Any]:
        extensions = ["binary_tensor_data", "parameters", "schedule_policy", "statistics"]
        return {"name": "ifrt", "version": ifrt.__version__, "extensions": extensions}

    def statistics(self, name: str = "", version: str = "") -> dict[str, Any]:
        """Of one model, or of all."""
        models = [self.find(name, version)] if name else self._models.values()
        each = [{"name": m.name, "version": VERSION, **m.statistics.to_json()} for m in models]
        return {"model_stats": each}
