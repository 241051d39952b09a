"""Says what keeps a step from skipping more rows, in words for the report."""

from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.origin import origin_of, position_of
from shardir.passes.cost.compute import is_product
from shardir.passes.sharding.views import is_view
from shardir.passes.skipping.sites import Sites


def what_keeps_rows(sites: Sites) -> list[str]:
    """Returns a sentence for the op that keeps the padding, and one for what keeps repeats."""
    reasons = []
    keeper = sites.needs.keeper if _keeps_a_product_whole(sites) else None
    if isinstance(keeper, ReturnOp | YieldOp):
        reasons.append("an output has a value at every position")
    elif keeper is not None:
        reasons.append(f"{named(keeper)} reads every position")
    if obstacle := sites.equal.obstacle:
        reasons.append(f"{named(obstacle)} keeps equal prefixes apart")
    return reasons


def _keeps_a_product_whole(sites: Sites) -> bool:
    """Returns whether some product on rows must compute every position of its examples."""
    products = (site for op, site in sites.of_ops.items() if is_product(op))
    by_row = [site for site in products if len(site.axes.positions) == 1]
    return not by_row or not all(site.space.rows.is_selective for site in by_row)


def named(op: Operation) -> str:
    """Returns an op's name, with its module and its line if they are known."""
    while is_view(op) and isinstance(op.operands[0].owner, AtenOp):  # a view is never the cause
        op = op.operands[0].owner
    name = op.arg("target", op.name) if isinstance(op, AtenOp) else op.name
    module = origin_of(op).module
    position = position_of(op)
    return name + (f" in {module}" if module else "") + (f" ({position})" if position else "")
