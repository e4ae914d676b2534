"""Reads where each op came from out of XLA's optimized HLO text."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeGuard

import attrs

from ifrt_xla import probes
from ifrt_xla.tracing.frames import Frames, field, unescaped
from ifrt_xla.tracing.schedule import Schedule

_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = .*? ([a-z][\w-]*)\(")
_TABLE_ROW = re.compile(r"(\d+) (.*)")
_TRANSFORMS = re.compile(r"^(?:p?jit|shard_map|call_exported)(?:\(.*\))?$|^closed_call$")
_HEAVY = ("dot", "convolution", "reduce", "gather", "scatter")


@attrs.frozen
class Source:
    """What the user would call an instruction."""

    name: str = ""
    location: str = ""
    kind: str = ""


class Module:
    """What traces need of a compiled module. Its text is read when they first do.

    `paths` gives the full path of each source file that the text has a short name for.
    """

    def __init__(
        self, text: Callable[[], str], paths: Callable[[], Mapping[str, str]] = dict
    ) -> None:
        self._text, self._paths = text, paths

    @functools.cached_property
    def sources(self) -> dict[str, Source]:
        return sources(self._text(), self._paths())

    @functools.cached_property
    def schedule(self) -> Schedule:
        return Schedule(self._text())


def sources(text: str, paths: Mapping[str, str] | None = None) -> dict[str, Source]:
    """The source of each instruction, by its name."""
    tables: dict[str, dict[str, str]] = collections.defaultdict(dict)
    members: dict[str, list[Source]] = collections.defaultdict(list)
    found: dict[str, Source] = {}
    neighbours: dict[str, list[str]] = collections.defaultdict(list)  # operands, and then users
    only_ops: dict[str, str] = {}  # the one op inside each fusion that has only one
    section, frames = "", None
    for line in text.split("\n"):
        if instruction := _INSTRUCTION.match(line):
            name, opcode = instruction.groups()
            frames = frames or Frames(tables, paths or {})  # the tables come before any instruction
            location, modules = frames.place(field(r"stack_frame_id=(\d+)", line))
            source = Source(_source_name(line, modules), location, _kind(opcode, line))
            if opcode == "fusion":
                inside = members[field(r"calls=%?([\w.-]+)", line)]
                source = _of_fusion(source, inside)
                if len(kinds := [each.kind for each in inside if each.kind != "parameter"]) == 1:
                    only_ops[name] = kinds[0]
            found[name] = source
            members[section].append(source)
            for operand in re.findall(r"%([\w.-]+)", line[instruction.end() :].partition(")")[0]):
                neighbours[name].append(operand)
                neighbours[operand].append(name)
        elif row := _TABLE_ROW.fullmatch(line):
            tables[section][row[1]] = row[2]
        elif line and line != "}":
            computation = _COMPUTATION.match(line)
            section = computation[1] if computation else line
    return _all_placed(found, neighbours, only_ops)


def _all_placed(
    found: Mapping[str, Source], neighbours: Mapping[str, list[str]], only_ops: Mapping[str, str]
) -> dict[str, Source]:
    """Spreads the users' scopes to the ops that the compiler made, the nearest first.

    Such an op may have only others of its kind as neighbours, as a weight's conversion does when
    XLA has also rewritten the product that takes it.
    """
    sources = dict(found)
    unplaced = {name for name, own in found.items() if "/" not in own.name and not own.location}
    candidates = set(unplaced)
    while candidates:
        placed = {
            name: _placed(found[name], named, only_ops.get(name, ""))
            for name in candidates
            if (named := [s for n in neighbours.get(name, ()) if _is_named(s := sources.get(n))])
        }
        sources |= placed
        unplaced.difference_update(placed)
        candidates = {n for name in placed for n in neighbours[name] if n in unplaced}
    return sources


def _is_named(source: Source | None) -> TypeGuard[Source]:
    if source is None or source.kind == "parameter" or source.kind.startswith(probes.PREFIX):
        return False  # these touch everything, so they say nothing of their neighbours
    return bool(source.location)


def one_of(kernel: str, candidates: Collection[Source]) -> Source:
    """The source of a launch. If that is not sure, it says so, and keeps only what is."""
    if len(candidates) == 1:
        return next(iter(candidates))
    locations = {each.location for each in candidates}
    doubt = f"one of {len(candidates)} ops" if candidates else "of no known op"
    name = "/".join([*_shared_scope(candidates), f"{kernel} ({doubt})"])
    return Source(name, locations.pop() if len(locations) == 1 else "", "ambiguous")


def _shared_scope(sources: Iterable[Source]) -> list[str]:
    levels = zip(*(source.name.split("/")[:-1] for source in sources), strict=False)
    return [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels)]


def _placed(own: Source, named: Sequence[Source], only_op: str) -> Source:
    """An op that the compiler made has no name, so it takes the scope that its neighbours share."""
    scope = _shared_scope(named) or named[-1].name.split("/")[:-1]  # or else its last user's
    return Source("/".join([*scope, own.name or only_op or own.kind]), named[-1].location, own.kind)


def _of_fusion(own: Source, members: Sequence[Source]) -> Source:
    """A fusion is named after its last op, but people look for the product inside it."""
    named = [member for member in members if member.name and member.kind != "parameter"]
    heavy = next((m for kind in _HEAVY for m in members if m.kind == kind), None)
    if heavy is not None and not heavy.name:
        heavy = None if own.name else Source(heavy.kind)
    chosen = heavy or (own if own.name or not named else named[-1])
    return attrs.evolve(chosen, kind="fusion")


def _kind(opcode: str, line: str) -> str:
    return field(r'custom_call_target="([^"]*)"', line) if opcode == "custom-call" else opcode


def _source_name(line: str, modules: Sequence[str]) -> str:
    steps = unescaped(field(r'op_name="((?:[^"\\]|\\.)*)"', line)).split(";")[0].split("/")
    *scopes, last = [step for step in steps if not _TRANSFORMS.match(step)] or steps
    return "/".join([*scopes, *modules, last]) if last else ""
