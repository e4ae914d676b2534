"""Parts for a model server: a queue with deadlines, padded shapes, batches, and generation."""

from ifrt_py.serving.admission.fair_share import FairShare
from ifrt_py.serving.admission.queued_request import Times
from ifrt_py.serving.buckets.buckets import Buckets
from ifrt_py.serving.engine.engine import Engine
from ifrt_py.serving.engine.prefixes import PrefixCache
from ifrt_py.serving.engine.stream import Stream
from ifrt_py.serving.padded import Padded
from ifrt_py.serving.queue.batching import Batching
from ifrt_py.serving.queue.queue import Queue
from ifrt_py.serving.queue.ticket import Ticket

__all__ = [
    "Batching",
    "Buckets",
    "Engine",
    "FairShare",
    "Padded",
    "PrefixCache",
    "Queue",
    "Stream",
    "Ticket",
    "Times",
]
