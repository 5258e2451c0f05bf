"""The traits of one kind of GPU."""

from dataclasses import dataclass

from hipgraph.compiler import Target

HOPPER = 90  # the one compute capability that has `wgmma`


@dataclass(frozen=True, kw_only=True)
class Hardware(Target):
    is_gpu: bool = True
    max_threads: int = 512
    architecture: str  # such as "sm_90" or "gfx942"
    shared_bytes: int  # the most that one group may use
    warp_size: int
    overlaps: bool = False  # a kernel may start while the one before it ends (programmatic dependent launch)
    allows_tf32: bool = False
    tile_change: str = "default"
    window_use: str = "auto"  # or "always" or "never"
    pipeline_use: str = "auto"  # likewise

    @property
    def capability(self) -> int | None:
        """NVIDIA's compute capability; None for AMD."""
        return int(self.architecture[3:]) if self.architecture.startswith("sm_") else None
