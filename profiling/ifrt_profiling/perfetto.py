"""Traces in Perfetto's own protobuf format, which is smaller and loads faster than JSON."""

import itertools
from typing import Any

from ifrt_profiling.analysis import timeline
from ifrt_profiling.analysis.trace import Trace
from ifrt_profiling.extras import MissingExtraError
from ifrt_profiling.text import option_text
from ifrt_py.extend.helpers import files

try:
    from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
    from perfetto.trace_builder.proto_builder import StreamingTraceProtoBuilder
except ImportError as error:
    raise MissingExtraError("perfetto") from error


def write_perfetto(trace: Trace, path: files.FilePath) -> None:
    """Writes the same tracks and arrows as `Trace.save`. `load` does not read this format."""
    uuids = itertools.count(1)
    with files.replacing(path) as file:
        builder = StreamingTraceProtoBuilder(file)
        for group in timeline.groups(trace._finished()):
            _describe(builder, parent := next(uuids), group.name)
            for track in group.tracks:
                _describe(builder, uuid := next(uuids), track.name, parent)
                _write_slices(builder, uuid, track)


def _describe(builder: Any, uuid: int, name: str, parent: int | None = None) -> None:
    packet = builder.create_packet()
    packet.track_descriptor.uuid = uuid
    packet.track_descriptor.name = name
    if parent is not None:
        packet.track_descriptor.parent_uuid = parent
    builder.write_packet(packet)


def _write_slices(builder: Any, uuid: int, track: timeline.Track) -> None:
    def event(kind: int, time_ns: int) -> Any:
        packet = builder.create_packet()
        packet.timestamp = time_ns
        packet.trusted_packet_sequence_id = 1
        packet.track_event.type = kind
        packet.track_event.track_uuid = uuid
        return packet

    open_ends: list[int] = []
    for bar in track.slices:
        while open_ends and open_ends[-1] <= bar.start_ns:
            builder.write_packet(event(TrackEvent.TYPE_SLICE_END, open_ends.pop()))
        packet = event(TrackEvent.TYPE_SLICE_BEGIN, bar.start_ns)
        begin = packet.track_event
        begin.name = bar.name
        begin.categories.append(bar.category)
        begin.flow_ids.extend(bar.arrows_out)
        begin.terminating_flow_ids.extend(bar.arrows_in)
        for name, value in bar.args.items():
            begin.debug_annotations.add(name=name, string_value=option_text(value))
        builder.write_packet(packet)
        open_ends.append(bar.end_ns)
    for end in reversed(open_ends):
        builder.write_packet(event(TrackEvent.TYPE_SLICE_END, end))
