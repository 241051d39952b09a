// RUN: shardir-opt %s --split-input-file --verify-diagnostics --propagate | filecheck %s

// CHECK-LABEL: @an_open_dim_keeps_its_split
// CHECK-NEXT:  dist.constrain(%x) {layout = "[?, tp]"} : !dist.tensor<8x8xf32, @m, [dp, tp]>
// CHECK-NEXT:  dist.constrain(%x) {layout = "[_, tp]"} : !dist.tensor<8x8xf32, @m, [_, tp]>
// CHECK-NEXT:  dist.constrain(%x) {layout = "[?, dp]"} : !dist.tensor<8x8xf32, @m, [_, dp]>
dist.mesh @m = <dp = 2, tp = 2>
func.func @an_open_dim_keeps_its_split(%x: !dist.tensor<8x8xf32, @m, [dp, _]>) {
  %0 = dist.constrain(%x) {layout = "[?, tp]"} : tensor<8x8xf32>
  %1 = dist.constrain(%x) {layout = "[_, tp]"} : tensor<8x8xf32>
  %2 = dist.constrain(%x) {layout = "[?, dp]"} : tensor<8x8xf32>
  func.return
}

// -----

// CHECK-LABEL: @open_types_are_filled_in_from_their_uses
// CHECK-SAME:  %x: !dist.tensor<8x8xf32, @m, [dp, tp]>, %w: !dist.tensor<8x8xf32, @m, [_, tp]>
// CHECK-NEXT:  aten.add(%x, %w) : !dist.tensor<8x8xf32, @m, [dp, tp]>
// CHECK-NEXT:  dist.constrain({{.*}}) {layout = "[dp, ?]"} : !dist.tensor<8x8xf32, @m, [dp, tp]>
dist.mesh @m = <dp = 2, tp = 2>
func.func @open_types_are_filled_in_from_their_uses(%x: !dist.tensor<8x8xf32, @m, [?, tp]>, %w: !dist.tensor<8x8xf32, @m, [_, ?]>) {
  %0 = aten.add(%x, %w) : !dist.tensor<8x8xf32, @m, [dp, ?]>
  func.return
}

// -----

// CHECK-LABEL: @a_constraint_reduces
// CHECK-NEXT:  dist.constrain(%x) {layout = "[?]"} : !dist.tensor<8xf32, @m, [_]>
dist.mesh @m = <tp = 2>
func.func @a_constraint_reduces(%x: !dist.tensor<8xf32, @m, [_], partial<sum: tp>>) {
  %0 = dist.constrain(%x) {layout = "[?]"} : tensor<8xf32>
  func.return
}

// -----

dist.mesh @m = <tp = 2>
func.func @main(%x: tensor<8x8xf32>) {
  // expected-error @+1 {{the result is [tp, _], which is not [?, tp]}}
  %0 = dist.constrain(%x) {layout = "[?, tp]"} : !dist.tensor<8x8xf32, @m, [tp, _]>
  func.return
}

// -----

dist.mesh @m = <tp = 2>
func.func @main(%x: tensor<8x8xf32>) {
  // expected-error @+1 {{unknown axis 'dp'}}
  %0 = dist.constrain(%x) {layout = "[?, dp]"} : tensor<8x8xf32>
  func.return
}

// -----

dist.mesh @m = <tp = 2>
// expected-error @+1 {{a layout with an open dim cannot be partial}}
func.func @main(%x: !dist.tensor<8xf32, @m, [?], partial<sum: tp>>) {
  func.return
}
