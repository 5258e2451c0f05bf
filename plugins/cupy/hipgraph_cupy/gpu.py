"""Turns a part into machine code for one kind of GPU. None of this needs the GPU to be present."""

import base64
import json
from collections.abc import Sequence
from typing import NamedTuple

from hipgraph import compiler
from hipgraph.compiler import Chain, Contraction, Dialect, Kernel, WeightLayout
from hipgraph.compiler.ir import Stage, Window
from hipgraph.plugin import DataType, GraphView
from hipgraph_cupy import attention, dialects, rtc, tiles, triton_attention, triton_matmul
from hipgraph_cupy.hardware import HOPPER, Hardware
from hipgraph_cupy.operand_writer import OperandKernel
from hipgraph_cupy.pipeline.choice import attention_kernel, product_kernel
from hipgraph_cupy.triton_pool import compile_in_worker, fingerprint, triton_version
from hipgraph_cupy.triton_printer import storage_type
from hipgraph_cupy.triton_template import TritonKernel
from hipgraph_cupy.window.choice import choose_patch, is_chosen, resident_groups
from hipgraph_cupy.window.kernel import render as render_window
from hipgraph_cupy.window.shape import Shape

SPARE_PARAMS = 2  # Triton appends two scratch pointers, which these kernels leave unused


class Binary(NamedTuple):
    code: bytes
    shared_bytes: int = 0  # that each launch must provide


class Program(NamedTuple):
    kernel: Kernel
    binary: Binary


class Job(NamedTuple):
    text: str  # C source, or a request to a Triton worker
    is_triton: bool
    shared_bytes: int = 0  # that C source leaves to its launch


class Gpu(Hardware):
    @property
    def dialect(self) -> Dialect:
        return dialects.cuda(self.capability, self.overlaps) if self.capability else dialects.HIP

    def has_matrix_kernel(self, data_type: DataType) -> bool:
        return data_type is DataType.FLOAT and (self.capability or 80) >= 80 and triton_version() is not None

    def contraction_parts(self, rows: int, columns: int, depth: int, batches: int) -> int:
        return tiles.choose_parts(rows, columns, depth, batches, self.cores)

    def pairs_products(self, products: Sequence[Contraction]) -> bool:
        is_templated = all(p.is_dense and self.has_matrix_kernel(p.reduction.type.storage) for p in products)
        return is_templated and tiles.pairing_pays(tiles.Problem.of(products), self.cores)

    def has_window_kernel(self, window: Window) -> bool:
        return is_chosen(Shape(window), self)

    def window_weights(self, window: Window) -> WeightLayout:
        return Shape(window).weight_layout()

    def compile(self, part: GraphView) -> list[Program]:
        kernels = compiler.kernels_for(compiler.fused_stages(part, self), self.generate)
        jobs = [self.job(kernel) for kernel in kernels]
        binaries = compiler.in_parallel(self.assemble, jobs)
        return [self._fitted(Program(kernel, binaries[job])) for kernel, job in zip(kernels, jobs, strict=True)]

    def _fitted(self, program: Program) -> Program:
        """Triton may pass a whole tile of an epilogue's addresses through shared memory. Generated C always fits."""
        if program.binary.shared_bytes <= self.shared_bytes:
            return program
        kernel = compiler.c_kernel(program.kernel.stage, self, self.dialect)
        return Program(kernel, self.assemble(self.job(kernel)))

    def generate(self, stage: Stage) -> Kernel:
        return self._templated(stage) or compiler.c_kernel(stage, self, self.dialect)

    def job(self, kernel: Kernel) -> Job:
        if not isinstance(kernel, TritonKernel):
            return Job(
                kernel.source, is_triton=False, shared_bytes=kernel.local_bytes * isinstance(kernel, OperandKernel)
            )
        tile = kernel.tile
        request = {
            "name": kernel.name,
            "source": kernel.source,
            "types": [f"*{_type_code(tensor.data_type)}" for tensor in kernel.tensors]
            + [_type_code(param.type.storage) for param in kernel.params],
            "aligned": [place for place, tensor in enumerate(kernel.tensors) if tensor.alignment % 16 == 0],
            "target": ["cuda" if self.capability else "hip", self.capability or self.architecture, self.warp_size],
            "options": {"num_warps": tile.warps, "num_stages": tile.stages if self.capability else min(tile.stages, 2)},
        }
        return Job(json.dumps(request), is_triton=True)

    def _templated(self, stage: Stage) -> Kernel | None:
        if stage.window:
            patch = choose_patch(Shape(stage.window), self)
            return render_window(stage, patch, resident_groups(patch, self), self.dialect)
        if not (stage.reductions and self.has_matrix_kernel(stage.reductions[-1].type.storage)):
            return None
        if (products := Contraction.each_of(stage)) and all(product.is_dense for product in products):
            tile = tiles.choose_tile(tiles.Problem.of(products), self.cores, self.shared_bytes, self.tile_change)
            return product_kernel(stage, products, self, self.dialect) or triton_matmul.render(
                stage, products, tile, self
            )
        if (chain := Chain.of(stage)) and attention.fits(chain):
            tile = tiles.choose_attention_tile(attention.problem(chain), self.cores, self.shared_bytes)
            return attention_kernel(stage, chain, self, self.dialect) or triton_attention.render(
                stage, chain, tile, self
            )
        return None

    def assemble(self, job: Job) -> Binary:
        if job.is_triton:
            reply = json.loads(compiler.cached((*fingerprint(), job.text), lambda: compile_in_worker(job.text)))
            return Binary(base64.b64decode(reply["binary"]), reply["shared"])
        tool = rtc.nvrtc() if self.capability else rtc.hiprtc()
        architecture = self.architecture + "a" * (self.capability == HOPPER)  # with Hopper's own instructions
        options = (f"{'--gpu-architecture' if self.capability else '--offload-arch'}={architecture}",)
        code = compiler.cached((tool.version, options, job.text), lambda: tool.compile(job.text, options))
        return Binary(code, job.shared_bytes)


def _type_code(data_type: DataType) -> str:
    """The spelling in a Triton signature, such as bf16."""
    name = storage_type(data_type).removeprefix("tl.")
    return name.replace("bfloat", "bf").replace("float", "fp").replace("uint", "u").replace("int", "i")
