"""Checkpoints in the layout of Hugging Face: computed as its libraries would, or refused."""
