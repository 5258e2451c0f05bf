"""Finds the installed providers. One that fails costs only itself, and its reason is kept."""

import os
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pluggy

from hipgraph.errors import HipgraphError
from hipgraph.graph.engine_id import engine_id
from hipgraph.ops import VendorOp
from hipgraph.plugin import API_VERSION, HOST, ArrayKind, Device, Engine, Knob, hooks
from hipgraph.runtime.knobs import knobs_of


@dataclass(frozen=True)
class EngineStatus:
    name: str
    devices: tuple[Device, ...] = ()
    reason: str | None = None  # why it is unavailable
    knobs: tuple[Knob, ...] = ()

    @property
    def id(self) -> int:
        return engine_id(self.name)

    @property
    def available(self) -> bool:
        return self.reason is None


def describe_failure(error: BaseException) -> str:
    return str(error) if isinstance(error, HipgraphError) else f"{type(error).__name__}: {error}"


class Offer(NamedTuple):
    """What one provider's hooks return."""

    engines: list[Engine]
    array_kinds: list[ArrayKind]
    ops: list[type[VendorOp]]

    @classmethod
    def of(cls, provider: Any, name: str) -> "Offer":
        manager = pluggy.PluginManager("hipgraph")
        manager.add_hookspecs(hooks)
        manager.register(provider, name)
        manager.check_pending()
        calls = manager.hook.hipgraph_engines, manager.hook.hipgraph_array_kinds, manager.hook.hipgraph_ops
        offer = cls(*([item for found in call() for item in found] for call in calls))
        _require(any(offer), "it offers no engine; mark its hipgraph_engines with @hookimpl")
        for engine in offer.engines:
            _require(isinstance(engine, Engine), f"{engine!r} is not an instance of Engine")
            _require(isinstance(engine.name, str) and engine.name, f"an engine's name is text, got {engine.name!r}")
            is_well_formed = all(isinstance(knob, Knob) for knob in engine.knobs)
            _require(is_well_formed, f"the knobs of engine {engine.name!r} must be Knob objects")
        for kind in offer.array_kinds:
            _require(isinstance(kind, ArrayKind), f"{kind!r} is not an instance of ArrayKind")
        for op in offer.ops:
            _require(isinstance(op, type) and issubclass(op, VendorOp), f"{op!r} is not a subclass of VendorOp")
            op.attribute_types()
        return offer


def _require(is_met: object, problem: str) -> None:
    if not is_met:
        raise HipgraphError(problem, "PLUGIN_ERROR")


class Registry:
    def __init__(self) -> None:
        self.engines: dict[str, Engine] = {}
        self.array_kinds: list[ArrayKind] = []
        self.ops: dict[str, type[VendorOp]] = {}  # by id
        self.failures: dict[str, str] = {}  # by provider
        self.versions: dict[str, str] = {}  # of each engine's package
        self._devices: dict[str, Device] = {HOST.id: HOST}

    def add(self, provider: Any, name: str, reserved: Collection[str] = ()) -> Offer:
        """Registers all that the provider offers, or nothing. Its engines may not have `reserved` names."""
        offer = Offer.of(provider, name)
        names = [*self.engines, *reserved, *(engine.name for engine in offer.engines)]
        for engine in offer.engines:
            _require(names.count(engine.name) == 1, f"an engine named {engine.name!r} is already registered")
        ids = [*self.ops, *(op.id for op in offer.ops)]
        for op in offer.ops:
            _require(ids.count(op.id) == 1, f"an op with the id {op.id!r} is already registered")
        self.engines |= {engine.name: engine for engine in offer.engines}
        self.array_kinds += offer.array_kinds
        self.ops |= {op.id: op for op in offer.ops}
        return offer

    def status(self, name: str) -> EngineStatus:
        """Opens the engine's devices. They are asked for each time, since a fork may take them away."""
        if name not in self.engines:
            installed = ", ".join(sorted(self.engines)) or "none"
            return EngineStatus(name, reason=self.failures.get(name, f"it is not installed (installed: {installed})"))
        knobs = knobs_of(self.engines[name])
        try:
            devices = tuple(self._devices.setdefault(d.id, d) for d in self._offered_devices(self.engines[name]))
        except Exception as error:
            return EngineStatus(name, reason=describe_failure(error), knobs=knobs)
        return EngineStatus(name, devices, None if devices else "it found no device", knobs)

    def _offered_devices(self, engine: Engine) -> Sequence[Device]:
        if engine.guest_of is None:
            return engine.devices()
        other = self.engines.get(engine.guest_of)
        _require(not (other and other.guest_of), f"it is a guest of {engine.guest_of}, which is itself a guest")
        status = self.status(engine.guest_of)
        _require(status.available, f"it runs on the devices of {status.name}, which is unavailable: {status.reason}")
        return engine.devices_among(status.devices)

    def find(self, name: str, wish: object) -> Device | None:
        """The engine's device with the id `wish`, or else the one that the engine takes `wish` to mean."""
        engine = self.engines[name]
        families = engine.device_families
        if isinstance(wish, str) and families is not None and wish.partition(":")[0] not in families:
            return None
        devices = self.status(name).devices
        if listed := [device for device in devices if isinstance(wish, str) and device.id == wish]:
            return listed[0]
        try:
            found = engine.find_device(wish) if devices else None
        except HipgraphError:
            raise
        except Exception as error:
            message = f"{name} failed to look for the device {wish!r}: {describe_failure(error)}"
            raise HipgraphError(message, "PLUGIN_ERROR") from error
        return found and self._devices.get(found.id, found)

    def on_device(self, wish: object) -> list[tuple[Engine, Device]]:
        return [(self.engines[name], device) for name in sorted(self.engines) if (device := self.find(name, wish))]


_lock = threading.RLock()
_registry: Registry | None = None


def registry() -> Registry:
    global _registry
    with _lock:
        if _registry is None:
            _registry = _discover()
        return _registry


def _discover() -> Registry:
    from importlib.metadata import entry_points  # slow to import

    found = Registry()
    allowed = os.environ.get("HIPGRAPH_PROVIDERS")
    entries = [(entry.name, entry.dist.name if entry.dist else "", entry) for entry in entry_points(group="hipgraph")]
    names, seen = {name for name, _, _ in entries}, set()
    # Of two entry points with one name, the core's wins.
    for name, package, entry in sorted(entries, key=lambda item: (item[0], item[1] != "hipgraph", item[1])):
        label = f"{name} ({package})" if name in seen else name
        seen.add(name)
        if allowed and name not in [word.strip() for word in allowed.split(",")]:
            found.failures[label] = "HIPGRAPH_PROVIDERS leaves it out"
            continue
        try:
            # An entry point's name is kept for its own engine, so that the order of loading cannot hand it to another.
            offer = found.add(_compatible(entry.load()), name, reserved=names - {name})
            found.versions |= {engine.name: entry.dist.version for engine in offer.engines if entry.dist}
        except (Exception, SystemExit) as error:
            found.failures[label] = f"its provider failed to load: {describe_failure(error)}"
    return found


def _compatible(provider: Any) -> Any:
    stated = getattr(provider, "HIPGRAPH_API_VERSION", None)
    _require(stated is not None, f"its module must state HIPGRAPH_API_VERSION = {API_VERSION}")
    _require(
        type(stated) is int and stated == API_VERSION,
        f"it was written for plugin API version {stated!r}, and this hipgraph has version {API_VERSION}",
    )
    return provider


def vendor_op(op_id: str) -> type[VendorOp] | None:
    return registry().ops.get(op_id)


def engines() -> list[EngineStatus]:
    """Every engine with its devices, or the reason why it is unavailable."""
    found = registry()
    working = [found.status(name) for name in found.engines]
    failed = [EngineStatus(name, reason=reason) for name, reason in found.failures.items()]
    return sorted(working + failed, key=lambda status: status.name)


@contextmanager
def provider_registered(provider: Any) -> Iterator[None]:
    """Offers the engines and ops of a provider that is not installed, inside a `with` block."""
    found = registry()
    added, kinds, ops = found.add(provider, repr(provider))
    try:
        yield
    finally:
        opened = {device.id for engine in added for device in found.status(engine.name).devices}
        for engine in added:
            del found.engines[engine.name]
        for kind in kinds:
            found.array_kinds.remove(kind)
        for op in ops:
            del found.ops[op.id]
        for device_id in opened - {HOST.id}:
            del found._devices[device_id]
