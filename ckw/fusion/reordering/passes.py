"""The rewrites, in their order."""

from __future__ import annotations

import functools

from ckw.fusion.graph.computation import Computation
from ckw.fusion.graph.steps import Block, Step
from ckw.fusion.reordering.checks import checked_afterwards
from ckw.fusion.reordering.copies import without_copies
from ckw.fusion.reordering.flattening import unflattened
from ckw.fusion.reordering.independence import in_parts, marked, with_private
from ckw.fusion.reordering.interchange import interchanged
from ckw.fusion.reordering.products import Matmul, with_products
from ckw.fusion.reordering.settling import settled
from ckw.fusion.reordering.site import Site, inside_out, rewritten
from ckw.fusion.reordering.spelling import mapped
from ckw.fusion.reordering.widening import widened


def reordered(work: Computation, matmul: Matmul | None = None) -> Computation:
    """The same results, sooner. The call's sizes must be the current ones, and may gain guards."""

    def find_products(step: Step, site: Site) -> Block:
        return (mapped(step, functools.partial(with_products, site=site, matmul=matmul)) if matmul else step,)

    if not work.steps:
        return work
    order = (
        inside_out(unflattened),
        inside_out(widened),
        inside_out(find_products),
        inside_out(marked),
        in_parts,
        interchanged,
    )
    return rewritten(work, *order, without_copies, inside_out(settled), checked_afterwards, inside_out(with_private))
