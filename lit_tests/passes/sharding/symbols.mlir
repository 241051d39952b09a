// RUN: shardir-opt %s --split-input-file --propagate --insert-reshards --verify-sharding | filecheck %s

// A split of symbolic rows survives a flattening and its inverse.
// CHECK-LABEL: @views
// CHECK-NEXT:  aten.view(%x) : !dist.tensor<4*B x S x 8 x f32, @m, [(B:dp, 4:tp), _, _]>
// CHECK-NEXT:  aten.view(%heads) : !dist.tensor<B x 4*S x 8 x f32, @m, [dp, tp, _]>
dist.symbol B {example = 8}
dist.symbol S {example = 16}
dist.mesh @m = <dp = 2, tp = 2>
func.func @views(%x: !dist.tensor<B x 4 x S x 8 x f32, @m, [dp, tp, _, _]>) -> !dist.tensor<B x 4*S x 8 x f32> {
  %heads = aten.view(%x) : !dist.tensor<4*B x S x 8 x f32>
  %rows = aten.view(%heads) : !dist.tensor<B x 4*S x 8 x f32>
  func.return %rows : !dist.tensor<B x 4*S x 8 x f32>
}

// -----

// Half of a dim is cut from each rank's part of it.
// CHECK-LABEL: @slices
// CHECK-NEXT:  aten.slice(%x) {{.*}} : !dist.tensor<S x f32, @m, [tp]>
dist.symbol S {example = 16}
dist.mesh @m = <tp = 2>
func.func @slices(%x: !dist.tensor<2*S x f32, @m, [(2, S:tp)]>) -> !dist.tensor<S x f32> {
  %half = aten.slice(%x) {dim = 0, start = #dist.expr<S>, end = #dist.expr<2*S>} : !dist.tensor<S x f32>
  func.return %half : !dist.tensor<S x f32>
}

// -----

// Sizes that only a guard makes equal have different shards, for all that a layout can show.
// CHECK-LABEL: @equal_by_a_guard
// CHECK-NEXT:  dist.reshard %x : !dist.tensor<S x f32, @m, [_]>
// CHECK-NEXT:  aten.add
dist.symbol S {example = 16}
dist.guard 2*floordiv(S, 2) eq S
dist.mesh @m = <tp = 2>
func.func @equal_by_a_guard(%x: !dist.tensor<S x f32, @m, [tp]>,
                            %y: !dist.tensor<2*floordiv(S, 2) x f32, @m, [_]>) -> !dist.tensor<S x f32> {
  %sum = aten.add(%x, %y) : !dist.tensor<S x f32>
  func.return %sum : !dist.tensor<S x f32>
}
