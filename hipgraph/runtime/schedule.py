"""Puts built parts in order, with the copies and the memory that they need."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from hipgraph.errors import ExecutionError
from hipgraph.plugin import HOST, Arguments, Device, Launcher, Memory, Runner, Step, Stream, TensorInfo, raw_bytes
from hipgraph.plugin.step import DIRECT
from hipgraph.runtime.arena import plan_arenas
from hipgraph.runtime.discovery import describe_failure
from hipgraph.runtime.partition import Part
from hipgraph.runtime.transfer import transfer, transfer_into_view

Placement = tuple[Device, TensorInfo]
MAX_IDLE_TIMELINES = 16


class Work(NamedTuple):
    device: Device
    step: Step
    engine: str

    @property
    def placements(self) -> list[Placement]:
        return [(self.device, tensor) for tensor in (*self.step.reads, *self.step.writes)]


class Copy(NamedTuple):
    tensor: TensorInfo
    source: Device
    target: Device

    @property
    def placements(self) -> list[Placement]:
        return [(self.source, self.tensor), (self.target, self.tensor)]


@dataclass
class Constants:
    """The constants of some parts, uploaded once, in as few blocks as each device allows."""

    memory: dict[Placement, Memory] = field(default_factory=dict)
    blocks: list[Any] = field(default_factory=list)

    @classmethod
    def upload(cls, parts: Sequence[Part]) -> "Constants":
        needed: dict[Device, dict[TensorInfo, Any]] = defaultdict(dict)
        for part in parts:
            needed[part.owner.device] |= {t: t.data for s in part.steps for t in s.reads if t.data is not None}
        constants = cls({(HOST, tensor): data for tensor, data in needed.pop(HOST, {}).items()})
        for device, contents in needed.items():
            for arena in plan_arenas([list(contents)], device.max_block_bytes):
                stream = device.stream(None)
                constants.blocks.append(allocate(device, arena.nbytes))
                for tensor, offset in arena.offsets.items():
                    memory = constants.memory[device, tensor] = device.place(constants.blocks[-1], offset, tensor)
                    device.upload(memory, raw_bytes(contents[tensor]), stream)
                device.synchronize(stream)
        return constants


def allocate(device: Device, nbytes: int) -> Any:
    try:
        return device.allocate(nbytes)
    except Exception as error:
        message = f"cannot allocate {nbytes:,} bytes on {device.id}: {describe_failure(error)}"
        raise ExecutionError(message, "ALLOC_FAILED") from error


class Context(NamedTuple):
    """The arenas and recorded launches that one execution in flight has to itself."""

    runners: list[Runner]
    keeps_alive: list[Any]
    owners: dict[Runner, str]  # whose steps a runner has, for errors


class Schedule:
    """The work of one plan, for one choice of the devices on which the caller's arrays live."""

    def __init__(
        self, parts: Sequence[Part], constants: Constants, homes: Mapping[TensorInfo, Device], device: Device
    ) -> None:
        """`homes` lists the caller's tensors in the order of their slots. `device` owns the caller's stream."""
        self.device = device
        self._constants = constants
        self._slots = {(home, tensor): slot for slot, (tensor, home) in enumerate(homes.items())}
        self.actions = _with_copies(parts, homes)
        uses: dict[Device, list[list[TensorInfo]]] = defaultdict(list)
        for action in self.actions:
            loose = [p for p in action.placements if p not in self._slots and p not in constants.memory]
            for holder in {holder for holder, _ in loose}:
                uses[holder].append([tensor for other, tensor in loose if other is holder])
        self.arenas = {holder: plan_arenas(steps, holder.max_block_bytes) for holder, steps in uses.items()}
        self.workspace_size = sum(arena.nbytes for arena in self.arenas.get(device, ()))
        self._idle: dict[Hashable, list[Context]] = {}
        self._lock = threading.Lock()
        self.is_captured = False  # a caller's captured graph points into this schedule's memory

    def run(
        self,
        memories: Sequence[Memory],
        arguments: Arguments,
        stream: Stream,
        workspace: tuple[int, Memory] | None = None,
    ) -> None:
        """`workspace` is the address and the handle of a block to use as the arena of `device`."""
        runner = None
        try:
            key = (self.device.timeline(stream), workspace and workspace[0])
            try:
                idle = self._idle[key]
                context = idle.pop()
            except (KeyError, IndexError):
                idle = self._pool(key)
                context = self._new_context(workspace and workspace[1])
            for runner in context.runners:
                runner(memories, arguments, stream)
        except Exception as error:
            where = context.owners.get(runner) if runner else None
            if isinstance(error, ExecutionError) and not where:
                raise
            message = f"the plan failed {where or f'on {self.device.id}'}: {describe_failure(error)}"
            raise ExecutionError(message, error.status if isinstance(error, ExecutionError) else None) from error
        idle.append(context)

    def _pool(self, key: tuple[Hashable, int | None]) -> list[Context]:
        """The idle contexts for a timeline and workspace. Old pools go, unless a caller's capture needs them."""
        with self._lock:
            self.is_captured |= self.device.is_recording(key[0])
            live: list[Any] = list(self._idle)
            for old in [k for k in live if k != key and not self.device.is_recording(k[0])][:-MAX_IDLE_TIMELINES]:
                del self._idle[old]
            return self._idle.setdefault(key, [])

    def _new_context(self, workspace: Memory | None) -> Context:
        owned, blocks = dict(self._constants.memory), []
        for device, arenas in self.arenas.items():
            is_given, start = workspace is not None and device is self.device, 0
            for offsets, nbytes in arenas:
                blocks.append(workspace if is_given else allocate(device, nbytes))
                owned |= {(device, t): device.place(blocks[-1], start + offset, t) for t, offset in offsets.items()}
                start += nbytes if is_given else 0
        runners, owners = [], {}
        for key, group in groupby(self.actions, _batch):
            actions: list[Any] = list(group)
            if not key:
                runners += [self._copier(copy, owned) for copy in actions]
                continue
            placements = [p for action in actions for p in action.placements]
            runner = key[1].record(
                [action.step for action in actions],
                {p[1]: owned[p] for p in placements if p in owned},
                {p[1]: self._slots[p] for p in placements if p in self._slots},
            )
            runners.append(runner if key[0] is self.device else _on_own_stream(runner, key[0]))
            owners[runners[-1]] = f"in {' or '.join(dict.fromkeys(action.engine for action in actions))} on {key[0].id}"
        return Context(runners, blocks, owners)

    def _copier(self, copy: Copy, owned: Mapping[Placement, Memory]) -> Runner:
        is_view = copy.target is not HOST and copy.placements[1] in self._slots
        move: Callable[..., None] = transfer_into_view if is_view else transfer
        ends = [(p[0], self._slots.get(p), owned.get(p)) for p in copy.placements]
        main = self.device

        def run(memories: Sequence[Memory], arguments: Arguments, stream: Stream) -> None:
            source, target = (
                (
                    device,
                    memory if slot is None else memories[slot],
                    stream if device is main else device.stream(None),
                )
                for device, slot, memory in ends
            )
            move(copy.tensor, source, target)

        return run


def _batch(action: Work | Copy) -> tuple[Device, Launcher, str | None] | None:
    """Neighbours with one key are recorded together. Plain steps gain nothing by that, so each engine's stay apart."""
    if isinstance(action, Copy):
        return None
    return action.device, action.step.launcher, action.engine if action.step.launcher is DIRECT else None


def _on_own_stream(runner: Runner, device: Device) -> Runner:
    """Only the plan's main device follows the caller's stream, so another must finish before the lease ends."""

    def run(memories: Sequence[Memory], arguments: Arguments, _: Stream) -> None:
        stream = device.stream(None)
        runner(memories, arguments, stream)
        device.synchronize(stream)

    return run


def _with_copies(parts: Sequence[Part], homes: Mapping[TensorInfo, Device]) -> list[Work | Copy]:
    actions: list[Work | Copy] = []
    holders = {tensor: [home] for tensor, home in homes.items()}
    results: dict[TensorInfo, None] = {}
    for part in parts:
        device = part.owner.device
        for step in part.steps:
            for tensor in step.reads:
                if tensor in holders and device not in holders[tensor]:
                    actions.append(Copy(tensor, holders[tensor][0], device))
                    holders[tensor].append(device)
            actions.append(Work(device, step, part.owner.engine.name))
            holders |= {tensor: [device] for tensor in step.writes}
            results |= {tensor: None for tensor in step.writes if tensor in homes}
    return actions + [Copy(t, holders[t][0], homes[t]) for t in results if homes[t] not in holders[t]]
