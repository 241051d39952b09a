// RUN: shardir-opt %s --expand-attention --verify-sharding | filecheck %s
// RUN: shardir-opt %s --expand-attention --lower-reshard --localize=rank=0 | filecheck %s --check-prefix=LOCAL
// RUN: not shardir-opt %s --localize 2>&1 | filecheck %s --check-prefix=TOO-EARLY

// TOO-EARLY: aten.attention needs other ranks' keys, so it has no local form; run expand-attention first

dist.mesh @m = <cp = 3>
!stripes = !dist.tensor<1x3x12x4xf32, @m, [_, _, (4, 3:cp), _]>
!blocks = !dist.tensor<1x3x12x4xf32, @m, [_, _, cp, _]>
!lse = !dist.tensor<1x3x12xf32, @m, [_, _, cp]>
!striped_lse = !dist.tensor<1x3x12xf32, @m, [_, _, (4, 3:cp)]>

// Each hop's keys travel while the hop before it runs.
// CHECK-LABEL: @ring
// CHECK-NEXT:  dist.shift(%k, %v) {dim = 2, by = 1, async = true}
// CHECK-NEXT:  aten.attention(%q, %k, %v) {is_causal = true, length = 12, hop = 0}
// CHECK-NEXT:  %[[K:.*]], %[[V:.*]] = dist.wait
// CHECK-NEXT:  dist.shift(%k, %v) {dim = 2, by = 2, async = true}
// CHECK-NEXT:  aten.attention(%q, %[[K]], %[[V]]) {is_causal = true, length = 12, hop = 1}
// CHECK-NEXT:  aten.merge_attention
// CHECK-NEXT:  dist.wait
// CHECK-NEXT:  hop = 2
// CHECK-NEXT:  aten.merge_attention({{.*}}) {is_last = true}
// CHECK-NEXT:  func.return
// The other ranks' stripes come after rank 0's, so its queries see the keys strictly below the diagonal.
// LOCAL-LABEL: @ring
// LOCAL:       aten.attention({{.*}}) {part = 0, is_causal = true} : tensor<1x3x4x4xf32>
// LOCAL:       aten.attention({{.*}}) {part = 1, is_causal = false, tril = -1}
func.func @ring(%q: !stripes, %k: !stripes, %v: !stripes) -> !stripes {
  %out, %lse = aten.attention(%q, %k, %v) {is_causal = true, context_parallel = "ring"} : !stripes, !striped_lse
  func.return %out : !stripes
}

// The window hides the last hop. The gradients of a hop's keys and values go back to their owner.
// CHECK-LABEL: @ring_backward_under_a_window
// CHECK-NEXT:  dist.shift(%x, %x) {dim = 2, by = 1, async = true}
// CHECK-NEXT:  hop = 0
// CHECK-NEXT:  dist.wait
// CHECK-NEXT:  %{{.*}}, %[[DK:.*]], %[[DV:.*]] = aten.attention_backward({{.*}}hop = 1
// CHECK-NEXT:  dist.shift(%[[DK]], %[[DV]]) {dim = 2, by = -1, async = true}
// CHECK-NOT:   hop = 2
func.func @ring_backward_under_a_window(%x: !blocks, %lse: !lse) -> (!blocks, !blocks) {
  %dq, %dk, %dv = aten.attention_backward(%x, %x, %x, %x, %x, %lse)
      {is_causal = true, triu = -3, context_parallel = "ring"} : !blocks, !blocks, !blocks
  func.return %dq, %dk : !blocks, !blocks
}

// CHECK-LABEL: @a_length_that_does_not_divide
// CHECK-NEXT:  %[[PADDED:.*]] = dist.resize(%x) {dim = 2} : !dist.tensor<1x1x9x4xf32, @m, [_, _, cp, _]>
// CHECK-NEXT:  dist.reshard %[[PADDED]] : !dist.tensor<1x1x9x4xf32, @m, [_, _, (3, 3:cp), _]>
// CHECK:       {is_causal = true, length = 7, hop = 2}
// CHECK:       dist.resize({{.*}}) {dim = 2} : !dist.tensor<1x1x7x4xf32, @m, [_, _, cp, _]>
!short = !dist.tensor<1x1x7x4xf32, @m, [_, _, cp, _]>
func.func @a_length_that_does_not_divide(%x: !short) -> !short {
  %out, %lse = aten.attention(%x, %x, %x) {is_causal = true, context_parallel = "ring"}
      : !short, !dist.tensor<1x1x7xf32, @m, [_, _, cp]>
  func.return %out : !short
}

// The backward moves only the gradients.
// CHECK-LABEL: @ulysses
// CHECK-NEXT:  %[[X:.*]] = dist.reshard %x : !dist.tensor<1x3x12x4xf32, @m, [_, cp, _, _]>
// CHECK-NEXT:  %[[OUT:.*]], %[[LSE:.*]] = aten.attention(%[[X]], %[[X]], %[[X]]) :
// CHECK-NEXT:  dist.reshard %[[OUT]] : !dist.tensor<1x3x12x4xf32, @m, [_, _, cp, _]>
// CHECK-NEXT:  %[[GRAD:.*]] = dist.reshard %grad
// CHECK-NEXT:  aten.attention_backward(%[[GRAD]], %[[X]], %[[X]], %[[X]], %[[OUT]], %[[LSE]]) :
func.func @ulysses(%x: !blocks, %grad: !blocks) -> (!blocks, !blocks) {
  %out, %lse = aten.attention(%x, %x, %x) {context_parallel = "ulysses"} : !blocks, !lse
  %dq, %dk, %dv = aten.attention_backward(%grad, %x, %x, %x, %out, %lse) {context_parallel = "ulysses"}
      : !blocks, !blocks, !blocks
  func.return %out, %dq : !blocks, !blocks
}

// CHECK-LABEL: @the_sequence_is_not_split
// CHECK-NEXT:  aten.attention(%x, %x, %x) :
!heads = !dist.tensor<1x3x12x4xf32, @m, [_, cp, _, _]>
func.func @the_sequence_is_not_split(%x: !heads) -> !heads {
  %out, %lse = aten.attention(%x, %x, %x) {context_parallel = "ring"} : !heads, !dist.tensor<1x3x12xf32, @m, [_, cp, _]>
  func.return %out : !heads
}
