"""Rewrites inline PTX as calls to the functions of ptx.h, so that all the code around it runs as generated."""

import re

_ASM = re.compile(r'\basm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);', re.DOTALL)
_OPERAND = re.compile(r'"([=+]?)(\w)"\((.*?)\)(?=\s*(?:,\s*"|:|$))')
_INSTRUCTION = re.compile(r"(?:(\w+): )?(?:@(!?\w+) )?(\S+) ?(.*)")
_TYPES = {"r": "unsigned", "n": "int", "l": "unsigned long long", "f": "float", "h": "unsigned short"}


def without_asm(source):
    return _ASM.sub(lambda found: _block(*found.groups()), source)


def _block(strings, constraints):
    """Inputs are evaluated once, even if a predicate skips their instruction. Outputs are passed by address."""
    lines, operands = [], []
    for number, (is_output, kind, value) in enumerate(_OPERAND.findall(constraints)):
        operands.append(f"&{value}" if is_output else f"operand{number}")
        if not is_output:
            lines.append(f"auto operand{number} = ({_TYPES[kind]})({value});")
    text = "".join(re.findall(r'"([^"]*)"', strings))
    lines += [_statement(instruction.strip(), operands) for instruction in text.lstrip("{").split(";")[:-1]]
    return f"{{ {' '.join(lines)} }}"


def _statement(instruction, operands):
    label, predicate, opcode, arguments = _INSTRUCTION.fullmatch(instruction).groups()
    if opcode == ".reg":
        return f"bool {arguments.removeprefix('.pred ')};"
    arguments = re.sub(r"%(\d+)", lambda found: operands[int(found[1])], re.sub(r"[][]", "", arguments))
    action = f"goto {arguments};" if opcode == "bra" else f"ptx::{_function(opcode)}({arguments});"
    return (f"{label}: " if label else "") + (f"if ({predicate}) " if predicate else "") + action


def _function(opcode):
    """`mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32` is `mma_row_col_f32_f32<f16>`."""
    narrow = re.search(r"\.(b?f16)", opcode)
    name = re.sub(r"\.(sync\.aligned|m\d+n\d+(k\d+)?|b?f16(x2)?)", "", opcode)
    return re.sub(r"\W+", "_", name) + (f"<ptx::{narrow[1]}>" if narrow else "")
