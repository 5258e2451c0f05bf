"""Finds the installed providers. One that fails costs only itself, and its reason is kept."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pluggy

from hipgraph.errors import HipgraphError
from hipgraph.graph.engine_id import engine_id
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


class Registry:
    def __init__(self) -> None:
        self.engines: dict[str, Engine] = {}
        self.array_kinds: list[ArrayKind] = []
        self.failures: dict[str, str] = {}  # by provider
        self._devices: dict[str, Device] = {HOST.id: HOST}

    def add(self, provider: Any, name: str) -> tuple[list[Engine], list[ArrayKind]]:
        manager = pluggy.PluginManager("hipgraph")
        manager.add_hookspecs(hooks)
        manager.register(provider, name)
        manager.check_pending()
        engines = [engine for found in manager.hook.hipgraph_engines() for engine in found]
        kinds = [kind for found in manager.hook.hipgraph_array_kinds() for kind in found]
        if not (engines or kinds):
            raise HipgraphError("it offers no engine; mark its hipgraph_engines with @hookimpl", "PLUGIN_ERROR")
        names = [*self.engines, *(engine.name for engine in engines)]
        for engine in engines:
            if names.count(engine.name) > 1:
                raise HipgraphError(f"an engine named {engine.name!r} is already registered", "PLUGIN_ERROR")
            if not all(isinstance(knob, Knob) for knob in engine.knobs):
                raise HipgraphError(f"the knobs of engine {engine.name!r} must be Knob objects", "PLUGIN_ERROR")
        self.engines.update({engine.name: engine for engine in engines})
        self.array_kinds += kinds
        return engines, kinds

    def status(self, name: str) -> EngineStatus:
        """Opens the engine's devices. They are asked for each time, since a fork may take them away."""
        if name not in self.engines:
            installed = ", ".join(sorted(self.engines)) or "none"
            return EngineStatus(name, reason=self.failures.get(name, f"it is not installed (installed: {installed})"))
        knobs = knobs_of(self.engines[name])
        try:
            devices = tuple(self._devices.setdefault(d.id, d) for d in self.engines[name].devices())
        except Exception as error:
            return EngineStatus(name, reason=describe_failure(error), knobs=knobs)
        return EngineStatus(name, devices, None if devices else "it found no device", knobs)

    def on_device(self, device_id: str) -> list[tuple[Engine, Device]]:
        family = device_id.partition(":")[0]
        return [
            (engine, device)
            for name, engine in sorted(self.engines.items())
            if engine.device_families is None or family in engine.device_families
            for device in self.status(name).devices
            if device.id == device_id
        ]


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
    for entry in sorted(entry_points(group="hipgraph"), key=lambda entry: entry.name):
        if allowed and entry.name not in [name.strip() for name in allowed.split(",")]:
            found.failures[entry.name] = "HIPGRAPH_PROVIDERS leaves it out"
            continue
        try:
            found.add(_compatible(entry.load()), entry.name)
        except (Exception, SystemExit) as error:
            found.failures[entry.name] = f"its provider failed to load: {describe_failure(error)}"
    return found


def _compatible(provider: Any) -> Any:
    stated = getattr(provider, "HIPGRAPH_API_VERSION", None)
    if stated is None:
        raise HipgraphError(f"its module must state HIPGRAPH_API_VERSION = {API_VERSION}", "PLUGIN_ERROR")
    if type(stated) is not int or stated != API_VERSION:
        message = f"it was written for plugin API version {stated!r}, and this hipgraph has version {API_VERSION}"
        raise HipgraphError(message, "PLUGIN_ERROR")
    return provider


def engines() -> list[EngineStatus]:
    """Every engine with its devices, or the reason why it is unavailable."""
    found = registry()
    working = [found.status(name) for name in found.engines]
    failed = [EngineStatus(name, reason=reason) for name, reason in found.failures.items()]
    return sorted(working + failed, key=lambda status: status.name)


@contextmanager
def provider_registered(provider: Any) -> Iterator[None]:
    """Offers the engines of a provider that is not installed, inside a `with` block."""
    found = registry()
    added, kinds = found.add(provider, repr(provider))
    try:
        yield
    finally:
        opened = {device.id for engine in added for device in found.status(engine.name).devices}
        for engine in added:
            del found.engines[engine.name]
        for kind in kinds:
            found.array_kinds.remove(kind)
        for device_id in opened - {HOST.id}:
            del found._devices[device_id]
