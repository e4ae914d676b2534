"""What generation_config.json says about how a reply is sampled and where it ends."""

from typing import Annotated

import attrs
import msgspec

import ifrt_py as ifrt
from ifrt_server.models.config import Config, Count
from ifrt_server.models.hub import Files

_FILE = "generation_config.json"
_Whole = Annotated[int, msgspec.Meta(ge=0)]

# All else by which transformers' `generate` chooses tokens, with the value that asks for nothing.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    "typical_p": 1,
    **dict.fromkeys(("top_h", "max_time", "stop_strings", "dola_layers", "watermarking_config")),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
    "exponential_decay_length_penalty": None,
}


@attrs.frozen
class GenerationConfig:
    """For what a request leaves out. Where the checkpoint is silent too, OpenAI's defaults hold.

    Attributes:
        stop: The tokens that end a reply.
        max_length: Of a prompt and its reply together.
    """

    stop: tuple[int, ...]
    temperature: float
    top_p: float
    top_k: int | None
    max_new_tokens: int | None
    max_length: int | None

    def max_tokens(self, prompt: int, context: int) -> int | None:
        """For a prompt of that many tokens. None fills the context."""
        if self.max_new_tokens is not None:
            most = self.max_new_tokens
        elif self.max_length is None:
            return None
        elif (most := self.max_length - prompt) < 1:
            raise ifrt.InvalidArgumentError(
                f"the prompt has {prompt} tokens, and the model's max_length is "
                f"{self.max_length}; send max_tokens, or shorten the prompt"
            )
        return most if prompt + most < context else None


def load(files: Files, config: Config) -> GenerationConfig:
    """As in transformers, config.json counts only if there is no file for this."""
    given = files.config(_FILE) if files.find(_FILE) else config
    given.require(_NEUTRAL, "to do without it, serve a folder whose copy of that file lacks it")
    stop = given.get("eos_token_id", _Whole | list[_Whole], [])
    if stop == []:
        reason = "so no reply would end"
        raise given.refusal("eos_token_id", reason, "serve a folder whose copy of that file has it")
    temperature = given.get("temperature", Annotated[float, msgspec.Meta(ge=0, le=1e6)], 1.0)
    return GenerationConfig(
        tuple(stop) if isinstance(stop, list) else (stop,),
        temperature if given.get("do_sample", bool, True) else 0.0,
        given.get("top_p", Annotated[float, msgspec.Meta(ge=0, le=1)], 1.0),
        given.get("top_k", _Whole, 0) or None,
        given.get("max_new_tokens", Count, None),
        given.get("max_length", Count, None),
    )
