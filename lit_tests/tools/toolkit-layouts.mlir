// RUN: shardir-opt %s --split-input-file --auto-parallel | filecheck %s

// CHECK-LABEL: @main
// CHECK-NEXT:  aten.relu(%x) : !dist.tensor<8x16xf32, @m, [a, _]>
// CHECK-NEXT:  func.return
dist.mesh @m = <a = 2>
func.func @one_op(%v: tensor<8x16xf32>) -> tensor<8x16xf32> {
  %y = aten.relu(%v) : tensor<8x16xf32>
  func.return %y : tensor<8x16xf32>
}
func.func @main(%x: !dist.tensor<8x16xf32, @m, [a, _]>) -> tensor<8x16xf32> {
  %y = func.call @one_op(%x) : (!dist.tensor<8x16xf32, @m, [a, _]>) -> tensor<8x16xf32>
  func.return %y : tensor<8x16xf32>
}

// -----

// CHECK-LABEL: @a_weight_is_gathered_before_it_is_expanded
// CHECK-NEXT:  %[[W:.*]] = dist.all_gather %w over a : !dist.tensor<32x48xf32, @m, [_, _]>
// CHECK-NEXT:  %all = aten.expand(%[[W]])
// CHECK-NEXT:  aten.bmm(%x, %all) : !dist.tensor<512x16x48xf32, @m, [_, a, _]>
// CHECK-NEXT:  func.return
dist.mesh @m = <a = 4>
func.func @a_weight_is_gathered_before_it_is_expanded(
    %x: !dist.tensor<512x16x32xf32, @m, [_, a, _]>, %w: !dist.tensor<32x48xf32, @m, [_, a]>) -> tensor<512x16x48xf32> {
  %all = aten.expand(%w) : tensor<512x32x48xf32>
  %y = aten.bmm(%x, %all) : tensor<512x16x48xf32>
  func.return %y : tensor<512x16x48xf32>
}

// -----

// CHECK:       dist.mesh @m = <a.0 = 8, a.1 = 2>
// CHECK-LABEL: @parts_of_an_axis_cross_a_reshape
// CHECK-NEXT:  aten.view(%x) : !dist.tensor<1024x8x512xf32, @m, [_, a.0, a.1]>
// CHECK-NEXT:  aten.sin
// CHECK-NEXT:  aten.view(%s) : !dist.tensor<1024x4096xf32, @m, [_, a.0*a.1]>
// CHECK-NEXT:  func.return
dist.mesh @m = <a = 16>
func.func @parts_of_an_axis_cross_a_reshape(%x: !dist.tensor<1024x4096xf32, @m, [_, a]>) -> tensor<1024x4096xf32> {
  %v = aten.view(%x) : tensor<1024x8x512xf32>
  %s = aten.sin(%v) : tensor<1024x8x512xf32>
  %y = aten.view(%s) : tensor<1024x4096xf32>
  func.return %y : tensor<1024x4096xf32>
}

// -----

// CHECK-LABEL: @a_rotation_moves_one_row
// CHECK-NEXT:  dist.halo(%x) {dim = 0, runs = {{\[}}[0, 1, 4095, 1], [0, 0, 1, 1]]} : !dist.tensor<4096x4096xf32, @m, [a, _]>
// CHECK-NEXT:  func.return
dist.mesh @m = <a = 16>
func.func @a_rotation_moves_one_row(%x: !dist.tensor<4096x4096xf32, @m, [a, _]>) -> tensor<4096x4096xf32> {
  %rest = aten.slice(%x) {dim = 0, start = 1, end = 4096} : tensor<4095x4096xf32>
  %first = aten.slice(%x) {dim = 0, start = 0, end = 1} : tensor<1x4096xf32>
  %y = aten.cat(%rest, %first) {dim = 0} : tensor<4096x4096xf32>
  func.return %y : tensor<4096x4096xf32>
}

// -----

// CHECK-LABEL: @a_forked_value_is_resharded_once
// CHECK:       dist.all_to_all
// CHECK-NOT:   dist.{{all|reduce|broadcast}}
// CHECK:       func.return
dist.mesh @m = <a = 4>
!columns = !dist.tensor<64x64xf32, @m, [_, a]>
func.func @a_forked_value_is_resharded_once(%x: !dist.tensor<64x64xf32, @m, [a, _]>) -> (!columns, !columns) {
  %fork = aten.tanh(%x) : tensor<64x64xf32>
  %0 = aten.sin(%fork) : tensor<64x64xf32>
  %1 = aten.exp(%0) : tensor<64x64xf32>
  %2 = aten.abs(%1) : !columns
  %3 = aten.cos(%fork) : tensor<64x64xf32>
  %4 = aten.neg(%3) : tensor<64x64xf32>
  %5 = dist.reshard %4 : !columns
  func.return %2, %5 : !columns, !columns
}
