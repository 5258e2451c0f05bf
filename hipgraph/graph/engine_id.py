"""Engine ids, which files store in place of names."""


def engine_id(name: str) -> int:
    """hipDNN's id for an engine: the 64-bit FNV-1a hash of its name, read as signed."""
    if not name:
        return 0
    digest = 0xCBF29CE484222325
    for byte in name.encode():
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return _signed(digest)


def parse_engine_id(text: str) -> int:
    """The id that `text` spells in decimal or hexadecimal, or else the id of that name."""
    try:
        return _signed(int(text, 0) % 2**64)
    except ValueError:
        return engine_id(text)


def _signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number
