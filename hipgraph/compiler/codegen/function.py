"""Puts a kernel's signature, and the definitions that it needs, around its statements."""

from hipgraph.compiler.codegen.writer import INDEX, Writer
from hipgraph.compiler.ir import Expr, Stage, Type
from hipgraph.compiler.kernel import Kernel, kernel_name


def finished(out: Writer, stage: Stage, groups: Expr, threads: int, schedule: str) -> Kernel:
    dialect, name, buffers = out.dialect, kernel_name(stage), out.all_buffers()
    declared, opening = [], [dialect.entry] * bool(dialect.entry)
    for buffer, label in buffers.items():
        const = "" if buffer in stage.writes else "const "
        pointer = dialect.pointer.format(type=const + out.storage_name(buffer.data_type))
        if dialect.takes_offsets:
            declared += [f"{pointer} {dialect.restrict} {label}_base", f"{dialect.int64} {label}_offset"]
            opening.append(f"{pointer} {label} = {label}_base + {label}_offset / {buffer.data_type.itemsize};")
        else:
            declared.append(f"{pointer} {dialect.restrict} {label}")
    declared += [
        f"{dialect.int64 if p.type is Type.INDEX else out.type_name(p.type)} {n}" for p, n in out.params.items()
    ]
    opening += [f"{dialect.shared} {out.type_name(t)} shared_{t.value}[{size}];" for t, size in out.shared.items()]
    head = f"{dialect.kernel.format(threads=threads)} {name}({', '.join(declared)}) {{"
    parts = [dialect.prelude, *out.helpers, "\n".join([head, *(f"  {line}" for line in opening), *out.lines, "}\n"])]
    if any("double" in part for part in parts):
        parts.insert(0, dialect.double_prelude)
    parts = [part.replace(INDEX, "int" if out.largest_index < 2**31 else dialect.int64) for part in parts if part]
    tensors = [buffer.tensor for buffer in buffers]
    local_bytes = sum(size * type.storage.itemsize for type, size in out.shared.items())
    return Kernel(
        name, "\n".join(parts), stage, tensors, list(out.params), groups, threads, schedule, parts[:-1], local_bytes
    )
