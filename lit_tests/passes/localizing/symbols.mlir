// RUN: shardir-opt %s --split-input-file --auto-parallel --localize="rank=1" | filecheck %s

// A rank's sizes are expressions. The program holds while the rank has rows.
// CHECK:       dist.guard chunk(B, 2, 1) - 1 ge 0
// CHECK-LABEL: @uneven_rows
// CHECK-SAME:  !dist.tensor<chunk(B, 2, 1) x S x 8 x f32>
// CHECK-NEXT:  aten.view(%x) : !dist.tensor<S*chunk(B, 2, 1) x 8 x f32>
// CHECK-NEXT:  aten.amax
// CHECK-NEXT:  dist.all_reduce
dist.symbol B {example = 5}
dist.symbol S {example = 16}
dist.mesh @m = <dp = 2>
func.func @uneven_rows(%x: !dist.tensor<B x S x 8 x f32, @m, [dp, _, _]>) -> tensor<8xf32> {
  %rows = aten.view(%x) : !dist.tensor<B*S x 8 x f32>
  %most = aten.amax(%rows) {dim = [0]} : tensor<8xf32>
  func.return %most : tensor<8xf32>
}

// -----

// CHECK:       dist.guard -chunk(B, 2, 1) ge 0
// CHECK-LABEL: @empty_shard
// CHECK-NEXT:  aten.full() {fill_value = 0xFFF0000000000000 : f64}
// CHECK-NEXT:  dist.all_reduce
dist.symbol B {example = 1}
dist.mesh @m = <dp = 2>
func.func @empty_shard(%x: !dist.tensor<B x f32, @m, [dp]>) -> tensor<f32> {
  %most = aten.amax(%x) {dim = [0]} : tensor<f32>
  func.return %most : tensor<f32>
}

// -----

// CHECK-LABEL: @own_positions
// CHECK-NEXT:  aten.arange() {end = #dist.expr<chunk(S, 2, 0) + chunk(S, 2, 1)>, start = #dist.expr<chunk(S, 2, 0)>
dist.symbol S {example = 16}
dist.mesh @m = <tp = 2>
func.func @own_positions(%x: !dist.tensor<S x i64, @m, [tp]>) -> !dist.tensor<S x i64> {
  %positions = aten.arange() {end = #dist.expr<S>} : !dist.tensor<S x i64>
  %y = aten.add(%x, %positions) : !dist.tensor<S x i64>
  func.return %y : !dist.tensor<S x i64>
}

// -----

// CHECK:       dist.symbol mb {example = 0, min = 0, max = 1}
// CHECK:       func.func private @stage0.forward(%{{.*}}: !dist.tensor<chunk(B, 2, mb) x f32>
// CHECK-LABEL: @microbatches_share_a_function
// CHECK:       func.call @stage0.forward({{.*}} {microbatch = 0, {{.*}} -> !dist.tensor<chunk(B, 2, 0) x f32>
// CHECK:       func.call @stage0.forward({{.*}} {microbatch = 1, {{.*}} -> !dist.tensor<chunk(B, 2, 1) x f32>
builtin.module attributes {shardir.microbatches = 2} {
  dist.symbol B {example = 5}
  dist.mesh @m = <dp = 2>
  func.func @microbatches_share_a_function(%x: !dist.tensor<B x f32, @m, [_]>) -> !dist.tensor<B x f32> {
    %y = aten.sin(%x) : !dist.tensor<B x f32>
    func.return %y : !dist.tensor<B x f32>
  }
}
