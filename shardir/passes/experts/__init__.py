"""Mixtures of experts: finding them in a trace, and sending tokens to them.

The pass `capture_experts` turns a model's way to run its experts into `aten.expert_*` ops, which
treat each token on its own. `grouped` handles models that sort their tokens, with the proof in
`sorting`, and `batched` those that pick a matrix for each token. `stacks` has what both need.

Once layouts are known, the pass `dispatch_tokens` sorts the rows again, now across ranks. `region`
rewrites the ops of one routing, and `repeated_ids` finds routings that are the same.
"""
