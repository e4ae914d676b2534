"""Reads modules.json, in which sentence-transformers lists a model's steps, and their configs."""

from typing import Any, NamedTuple

import attrs

from ifrt_server.models import bert_weights
from ifrt_server.models.bert import NORMALIZE
from ifrt_server.models.config import Config, Count, damaged
from ifrt_server.models.hub import Files
from ifrt_server.models.pooling import POOLINGS
from ifrt_server.models.tensors import Tensors

# Before sentence-transformers 6, each pooling had a flag. Their vectors are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TANH = "torch.nn.modules.activation.Tanh"
_ACTIVATIONS = {
    _TANH: "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.linear.Identity": "linear",
}
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_ENCODER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_ENCODER_NEUTRAL = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_ENCODER_HONOURED = ("max_seq_length", "do_lower_case", "unpad_inputs")


class Module(NamedTuple):
    """`kind` is the name of its class, and `folder` is empty or ends with a slash."""

    kind: str
    folder: str


def listed(files: Files) -> list[Module]:
    """A Transformer, a Pooling, and then any of Dense and Normalize."""
    if files.find("modules.json") is None:
        raise files.lacks(
            "modules.json, which says how to pool its tokens",
            "choose a sentence-transformers model, or write one with SentenceTransformer.save",
        )
    modules: list[Module] = []
    for fields in files.json("modules.json", list):
        if not isinstance(fields, dict):
            raise damaged(files.name, "modules.json", "each module should be a dict")
        entry = Config(files.name, "modules.json", fields)
        path, folder = entry.get("type", str), entry.get("path", str, "")
        known = (["Transformer"], ["Pooling"], ["Dense", "Normalize"])[min(len(modules), 2)]
        kind = path.rpartition(".")[2]
        if not path.startswith("sentence_transformers.") or kind not in known:
            raise entry.refusal("type", f"in that place the server knows only {', '.join(known)}")
        modules.append(Module(kind, folder and f"{folder}/"))
    if len(modules) < 2:
        raise damaged(files.name, "modules.json", "it lists no Pooling")
    return modules


def encoder_settings(files: Files, module: Module) -> Config:
    """Any field that is not known here could be an argument for the model or its tokenizer."""
    for file in _ENCODER_FILES:
        if (settings := files.config(module.folder + file, is_optional=True)).fields:
            break
    others = [field for field in settings.fields if field not in _ENCODER_HONOURED]
    settings.require({field: _ENCODER_NEUTRAL.get(field) for field in others})
    return settings


def pooling(files: Files, module: Module, *, has_prompt: bool) -> tuple[str, ...]:
    config = files.config(f"{module.folder}config.json")
    if has_prompt:
        config.require({"include_prompt": True})
    flagged = [name for flag, name in _POOLING_FLAGS.items() if config.get(flag, bool, False)]
    given = config.get("pooling_mode", str | list[str], flagged or "mean")
    names = (given,) if isinstance(given, str) else tuple(given)
    if not names or not POOLINGS.keys() >= set(names):
        raise config.refusal("pooling_mode", f"the server knows only {', '.join(POOLINGS)}")
    return names


@attrs.define
class Steps:
    """Those after the pooling.

    Attributes:
        width: Of the vector that they give.
        names: As in `Bert.after`.
        dense: The weights of those that have any.
    """

    width: int
    names: list[str] = attrs.Factory(list)
    dense: list[dict[str, Any]] = attrs.Factory(list)

    def add(self, files: Files, module: Module) -> None:
        is_dense = module.kind == "Dense"
        config = files.config(f"{module.folder}config.json", is_optional=not is_dense)
        config.require({**_ON_THE_VECTOR, "use_residual": False})
        if not is_dense:
            self.names.append(NORMALIZE)
            return
        activation = config.choice("activation_function", list(_ACTIVATIONS), _TANH)
        inputs, self.width = self.width, config.get("out_features", Count)
        tensors, has_bias = Tensors(files, module.folder), config.get("bias", bool, True)
        weights = bert_weights.linear(tensors, "linear", inputs, self.width, has_bias=has_bias)
        self.names.append(_ACTIVATIONS[activation])
        self.dense.append({"linear": weights})
