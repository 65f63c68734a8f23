"""The rewrites, in their order."""

from __future__ import annotations

import functools

from ckw.fusion.graph.computation import Computation
from ckw.fusion.graph.steps import Repeat, walk
from ckw.fusion.reordering.checks import checked_afterwards
from ckw.fusion.reordering.copies import without_copies
from ckw.fusion.reordering.flattening import unflattened
from ckw.fusion.reordering.hoisting import hoisted
from ckw.fusion.reordering.independence import in_parts, marked, with_private
from ckw.fusion.reordering.interchange import interchanged
from ckw.fusion.reordering.pivots import widened_in_pieces
from ckw.fusion.reordering.products import Matmul, with_products
from ckw.fusion.reordering.pushing import pushed
from ckw.fusion.reordering.radii import without_roots
from ckw.fusion.reordering.settling import settled
from ckw.fusion.reordering.site import inside_out, rewritten
from ckw.fusion.reordering.turning import turned
from ckw.fusion.reordering.wavefronts import by_wavefronts
from ckw.fusion.reordering.workspaces import with_workspaces


def reordered(work: Computation, matmul: Matmul) -> Computation:
    """The same results, sooner. The call's sizes must be the current ones, and may gain guards."""
    if not any(isinstance(each, Repeat) for each in walk(work.steps)):
        return work
    work = rewritten(work, inside_out(unflattened), with_workspaces, inside_out(widened_in_pieces))
    return rewritten(
        by_wavefronts(work),
        inside_out(functools.partial(with_products, matmul=matmul)),
        inside_out(marked),
        in_parts,
        interchanged,
        inside_out(pushed),
        hoisted,
        inside_out(functools.partial(with_products, matmul=matmul, takes_masks=True)),
        without_copies,
        inside_out(settled),
        inside_out(without_roots),
        turned,
        checked_afterwards,
        inside_out(with_private),
    )
