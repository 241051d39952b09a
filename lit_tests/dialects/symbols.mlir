// RUN: shardir-opt %s | shardir-opt | filecheck %s

// CHECK: dist.symbol B {example = 8, min = 1, max = 64}
// CHECK: dist.symbol S {example = 16, min = 2}
// CHECK: dist.symbol T {example = 0.5}
// CHECK: dist.guard -S + 512 ge 0
dist.symbol B {example = 8, max = 64}
dist.symbol S {example = 16, min = 2}
dist.symbol T {example = 0.5}
dist.guard 512 ge S
dist.mesh @m = <dp = 2, tp = 2>

// CHECK-LABEL: @types
// CHECK-SAME: !dist.tensor<B x (S + 1) x 4 x 64 x f32>
// CHECK-SAME: !dist.tensor<B*S x 64 x f32, @m, [(B:dp, S), tp]>
// An even split merges with what follows it.
// CHECK-SAME: !dist.tensor<4*S x f32, @m, [tp]>
// CHECK-SAME: !dist.tensor<floordiv(S + 1, 2) x f32>
func.func @types(%a: !dist.tensor<B x (1 + S) x 4x64xf32>,
                 %b: !dist.tensor<S*B x 64 x f32, @m, [(B:dp, S), tp]>,
                 %c: !dist.tensor<4*S x f32, @m, [(4:tp, S)]>,
                 %d: !dist.tensor<(floordiv(S - 1, 2) + 1) x f32>) {
  func.return
}

// CHECK-LABEL: @arguments
// CHECK: aten.div(%x) {other = #dist.expr<B*S>}
// CHECK: aten.mul(%{{.*}}) {other = #dist.expr<div(T, sqrt(S))>}
func.func @arguments(%x: !dist.tensor<B x S x f32>) -> !dist.tensor<B x S x f32> {
  %0 = aten.div(%x) {other = #dist.expr<S*B>} : !dist.tensor<B x S x f32>
  %1 = aten.mul(%0) {other = #dist.expr<div(T, sqrt(S))>} : !dist.tensor<B x S x f32>
  func.return %1 : !dist.tensor<B x S x f32>
}
