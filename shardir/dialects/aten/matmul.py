"""Matrix products."""

from shardir.dialects.aten.op import define
from shardir.dialects.rules.rule import Rule, Signature

PRODUCTS = {"mm": "ik,kj->ij", "bmm": "bik,bkj->bij", "mv": "ik,k->i", "dot": "k,k->", "vdot": "k,k->"}


def _define_product(name: str, spec: str) -> None:
    @define(name)
    def product(op: Signature) -> Rule:
        return op.rule(spec, reduce="sum", linear="each")


for _name, _spec in PRODUCTS.items():
    _define_product(_name, _spec)
