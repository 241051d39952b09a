// RUN: shardir-opt %s --split-input-file --split-axes | filecheck %s

// CHECK:       dist.mesh @m = <a.0 = 2, a.1 = 4, a.2 = 2, b = 4>
// CHECK-LABEL: @each_reshape_cuts_the_axis
// CHECK-SAME:  [a.0*a.1*a.2, b]
dist.mesh @m = <a = 16, b = 4>
func.func @each_reshape_cuts_the_axis(%x: !dist.tensor<64x8xf32, @m, [a, b]>) {
  %0 = aten.view(%x) : tensor<8x8x8xf32>
  %1 = aten.view(%0) : tensor<2x4x8x4x2xf32>
  func.return
}

// -----

// CHECK:       dist.mesh @m = <a.0 = 2, a.1 = 2>
// CHECK-LABEL: @a_constraint_counts_backwards_too
dist.mesh @m = <a = 4>
func.func @a_constraint_counts_backwards_too(%x: tensor<2x8xf32>) {
  %0 = aten.view(%x) : tensor<16xf32>
  %1 = dist.constrain(%0) {layout = "[a]"} : tensor<16xf32>
  func.return
}

// -----

// CHECK:       dist.mesh @m = <a = 4>
// CHECK-LABEL: @the_cuts_of_an_uneven_split_would_move
dist.mesh @m = <a = 4>
func.func @the_cuts_of_an_uneven_split_would_move(%x: !dist.tensor<16xf32, @m, [a]>, %y: !dist.tensor<6xf32, @m, [a]>) {
  %0 = aten.view(%x) : tensor<2x8xf32>
  func.return
}
