"""Matrix products."""

from shardir.dialects.aten.labels import broadcast_to
from shardir.dialects.aten.op import define
from shardir.dialects.rules.rule import Rule, Signature

PRODUCTS = {
    "mm": "ik,kj->ij",
    "bmm": "bik,bkj->bij",
    "mv": "ik,k->i",
    "dot": "k,k->",
    "vdot": "k,k->",
}


def _define_product(name: str, spec: str) -> None:
    @define(name)
    def product(op: Signature) -> Rule:
        return op.rule(spec, reduce="sum", linear="each")


for _name, _spec in PRODUCTS.items():
    _define_product(_name, _spec)


@define("addmm")
def addmm(op: Signature) -> Rule:
    # The `fuse` pass makes this op. `k` cannot be split, since every rank would add the bias.
    bias = broadcast_to(op.inputs[0], ["i", "j"])
    return op.rule(([bias, ["i", "k"], ["k", "j"]], [["i", "j"]]), broadcast=True)
