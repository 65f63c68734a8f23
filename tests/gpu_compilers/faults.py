"""What is wrong with a function as a GPU's compiler has built it."""

from collections import defaultdict

from ckw.cl.alignment import BOUNDARY, Alignments
from ckw.cl.split import split_mask
from ckw.ir.node import TRUE
from ckw.ir.statements import Load, Loop, Store, walk


def proofs(stages):
    """By memory space and whether it stores, whether each access of a function is proven to be 128 aligned bits."""
    alignments, found = Alignments(False, [each.bindings for each in stages]), defaultdict(list)
    for statement in walk(stages[0].body):
        if isinstance(statement, Loop):
            alignments.counter(statement.symbol, statement.start, statement.step)
        elif isinstance(statement, Load | Store) and (access := statement.access).buffer.space in ("global", "local"):
            whole = access.lanes * access.buffer.type.size >= BOUNDARY and split_mask(access.mask)[1] is TRUE
            proven = whole and alignments.proves(access.buffer, access.offset, access.lanes)
            found[access.buffer.space, isinstance(statement, Store)].append(proven)
    return found


def faults(kernel, name, compiled, known_spill=0):
    """Compilers merge and copy accesses, so they are compared by kind: if all are proven, all must be wide."""
    pairs = [pair for pair in zip(kernel.program.stages, kernel.entries, strict=True) if pair[1].name == name]
    if (declared := pairs[0][1].local_bytes) > kernel.target.local_bytes:
        yield f"declares {declared} B of local memory"
    if compiled.spilled > known_spill:
        yield f"spills {compiled.spilled} B"
    for kind, proven in proofs([stage for stage, _ in pairs]).items():
        wide = [each.wide for each in compiled.accesses if (each.space, each.stores) == kind]
        if not all(wide) and (all(proven) or (any(proven) and not any(wide))):
            yield f"{wide.count(False)} of {len(wide)} {kind[0]} {'stores' if kind[1] else 'loads'} are narrow"
