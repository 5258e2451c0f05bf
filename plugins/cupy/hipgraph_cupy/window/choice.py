"""Whether a convolution gets the window kernel, and with which tile. The thresholds were measured on an H100."""

from hipgraph.compiler import ir
from hipgraph_cupy.hardware import HOPPER, Hardware
from hipgraph_cupy.operand_writer import CELL
from hipgraph_cupy.tiles import TILE_CHANGES
from hipgraph_cupy.window.patch import Patch
from hipgraph_cupy.window.shape import PIXELS, TERMS, Shape

MOST_ROWS = 32  # the widest product of a warpgroup
SETUP_ROWS = 3  # what starting a group costs, in rows of its tile
REGISTERS, SPARE_REGISTERS = 65536, 32  # of a multiprocessor; and of a thread, beside its sums and weights


def is_chosen(shape: Shape, gpu: Hardware) -> bool:
    if (gpu.capability or 0) < 80 or gpu.window_use == "never" or not shape.is_possible:
        return False
    return (gpu.window_use == "always" or _is_faster(shape, gpu)) and bool(_patches(shape, gpu))


def _is_faster(shape: Shape, gpu: Hardware) -> bool:
    window = shape.window
    taps, width = ir.points(window.taps), window.pixel[1].hi + 1
    pixels_per_core = ir.points([window.image, *window.pixel]) / gpu.cores
    if -width % PIXELS > width / 3:
        return False
    if window.source:  # every group loads all of the source, which must be little, or else save a launch
        return taps <= 9 and shape.source_steps <= (6 if pixels_per_core < 4 else 4)
    if shape.is_diagonal:  # with fewer taps, a depthwise convolution is bound by memory in plain code too
        return taps * shape.channels >= 18 if shape.channels > 1 else taps >= 36
    if shape.channels <= CELL:
        return True
    if taps < 9 or pixels_per_core < 64:
        return False
    if shape.channels <= 32:
        return True
    # With more channels and filters, Triton's large tiles reuse each load well enough.
    is_narrow = min(shape.channels, shape.filters) <= 64
    return is_narrow and window.stride == (1, 1) and (gpu.capability or 0) <= HOPPER


def choose_patch(shape: Shape, gpu: Hardware) -> Patch:
    """The rows with which the busiest multiprocessor has least to do."""

    def work(patch: Patch) -> int:
        side_by_side = gpu.cores * (1 if patch.uses_warpgroups else max(1, 8 // patch.warps))
        return -(-ir.volume(patch.tile_counts).hi // side_by_side) * (patch.tile_rows + SETUP_ROWS)

    return min(_patches(shape, gpu), key=work)


def _patches(shape: Shape, gpu: Hardware) -> list[Patch]:
    """Those of which two fit a multiprocessor, so that one loads or stores while the other multiplies."""
    uses_warpgroups = gpu.capability == HOPPER and not shape.is_diagonal and shape.span >= TERMS and shape.blocks > 2
    if uses_warpgroups:  # a short sum needs more groups to hide their loads and stores
        warps = 4 if -(-shape.blocks // 4) % 2 else 8
        most = MOST_ROWS if shape.slabs * shape.steps * shape.tap_rows >= 72 else 20
    else:
        choices = range(1, 9 if shape.window.source else 5)
        warps = min(choices, key=lambda count: -(-shape.blocks // count) * (count + 0.5))
        most = 14 // (shape.window.stride[0] if shape.is_diagonal else 1)
    most = min(int(most * TILE_CHANGES.get(gpu.tile_change, (1,))[0]), MOST_ROWS, shape.window.pixel[0].hi + 1)
    patches = (Patch(shape, rows, warps, uses_warpgroups) for rows in range(min(2, most), most + 1))
    return [patch for patch in patches if _fitting(patch, gpu) >= 2]


def resident_groups(patch: Patch, gpu: Hardware) -> int:
    """How many groups fit a multiprocessor, if each gets the registers that it needs."""
    weights = patch.shape.tap_rows * (2 if patch.uses_warpgroups else 1)
    registers = -(-(4 * (patch.tile_rows + weights) + SPARE_REGISTERS) // 8) * 8
    return max(1, min(REGISTERS // (32 * patch.warps * registers), _fitting(patch, gpu), 16))


def _fitting(patch: Patch, gpu: Hardware) -> int:
    return gpu.shared_bytes // (patch.nbytes + 1024)  # the driver keeps that much for each group
