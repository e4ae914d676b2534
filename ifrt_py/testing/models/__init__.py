"""Whole models with random weights, in which ops meet at the sizes and layouts of real ones."""

from ifrt_py.testing.models import conv_net, decoder, encoder
from ifrt_py.testing.models.core import Model, Run

all_models = [encoder.encoder_block, decoder.decoder_step, conv_net.conv_net]

__all__ = ["Model", "Run", "all_models"]
