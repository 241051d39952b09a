"""A digest of some IR, for ranks to compare and for caches to look up."""

import hashlib

from xdsl.ir import Attribute, Operation, SSAValue

from shardir.dialects.dist.origin import ORIGIN, origin_of


def fingerprint(*roots: Operation, with_origins: bool = False) -> str:
    """Returns a digest of what a program, or some of its ops, compute.

    It leaves out source paths, which differ between machines. `with_origins` adds each op's phase
    and module, which change no result, but which the passes go by.
    """
    digest = hashlib.sha256()
    numbers: dict[SSAValue, int] = {}
    spellings: dict[int, str] = {}

    def spell(attr: Attribute) -> str:
        if id(attr) not in spellings:
            spellings[id(attr)] = str(attr)
        return spellings[id(attr)]

    for op in (inner for root in roots for inner in root.walk()):
        arguments = (arg for region in op.regions for block in region.blocks for arg in block.args)
        defined = [*op.results, *arguments]
        numbers |= {value: len(numbers) + i for i, value in enumerate(defined)}
        named = (op.attributes | op.properties).items()
        attrs = sorted((key, spell(attr)) for key, attr in named if key != ORIGIN)
        operands = [numbers[value] for value in op.operands]
        types = [spell(value.type) for value in defined]
        digest.update(repr((op.name, operands, attrs, types)).encode())
        if with_origins:
            origin = origin_of(op)
            digest.update(f"{origin.phase} {origin.module}".encode())
    return digest.hexdigest()
