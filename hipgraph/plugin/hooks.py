"""The pluggy hooks that a provider implements. Its entry point is in the group `hipgraph`."""

from collections.abc import Sequence

import pluggy

from hipgraph.ops import VendorOp
from hipgraph.plugin.arrays import ArrayKind
from hipgraph.plugin.engine import Engine

# A provider states the version it was written for, as `HIPGRAPH_API_VERSION = 1`. It rises only when a change would
# break providers. Additions, such as a new hook, leave it alone.
API_VERSION = 1

hookspec = pluggy.HookspecMarker("hipgraph")
hookimpl = pluggy.HookimplMarker("hipgraph")


@hookspec
def hipgraph_engines() -> Sequence[Engine]:
    """The provider's engines. Making them must open no device."""
    return ()


@hookspec
def hipgraph_array_kinds() -> Sequence[ArrayKind]:
    """The array types that live on the provider's devices."""
    return ()


@hookspec
def hipgraph_ops() -> Sequence[type[VendorOp]]:
    """The provider's own ops, so that files load them as themselves."""
    return ()
