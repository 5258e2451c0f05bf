"""`opencl:PLATFORM:DEVICE`, where each part is an index or a piece of a name."""

import pyopencl as cl

from hipgraph.errors import NotSupportedError
from hipgraph.plugin import Device
from hipgraph_opencl.queues import Listed, listed


def find(wish: object) -> Device | None:
    """A part that is empty or left out matches any. A lone number is an id, not a name."""
    if isinstance(wish, cl.Device):
        return find(next(("opencl:{}:{}".format(*each.place) for each in listed() if each.queue.native == wish), None))
    family, colon, name = wish.partition(":") if isinstance(wish, str) else ("", "", "")
    if family != "opencl" or not colon or name.isdecimal():
        return None
    found = listed()
    for level, part in enumerate(name.split(":", 1)):
        found = _matching(found, part.strip().casefold(), level)
    if len(found) != 1:
        problem = "several OpenCL devices match" if found else "no OpenCL device matches"
        raise NotSupportedError("\n  ".join([f"{problem} {wish!r}; the choices are:", *map(str, found or listed())]))
    if found[0].queue.defect:
        raise NotSupportedError(str(found[0]))
    return found[0].queue.device


def _matching(choices: list[Listed], part: str, level: int) -> list[Listed]:
    if part.isdecimal() and len(part) < 3:  # a longer number is a model's, such as 4090
        return [choice for choice in choices if choice.place[level] == int(part)]
    names = [choice.queue.names[level].casefold() for choice in choices]
    return [c for c, name in zip(choices, names, strict=True) if (name == part if part in names else part in name)]
