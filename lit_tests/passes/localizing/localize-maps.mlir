// RUN: shardir-opt %s --split-input-file --localize | filecheck %s

// CHECK-LABEL: @a_rank_runs_the_inner_ops
// CHECK-NEXT:  %[[X:.*]] = aten.view(%x) : tensor<4x8xf32>
// CHECK-NEXT:  %[[W:.*]] = aten.view(%w) : tensor<8x2xf32>
// CHECK-NEXT:  %[[Y:.*]] = aten.mm(%[[X]], %[[W]]) : tensor<4x2xf32>
// CHECK-NEXT:  %[[Z:.*]] = aten.relu(%[[Y]]) : tensor<4x2xf32>
// CHECK-NEXT:  aten.view(%[[Z]]) : tensor<1x4x2xf32>
dist.mesh @m = <a = 3>
!y = !dist.tensor<3x4x2xf32, @m, [a, _, _]>
func.func @a_rank_runs_the_inner_ops(%x: !dist.tensor<3x4x8xf32, @m, [a, _, _]>, %w: !dist.tensor<1x8x2xf32, @m, [_, _, _]>) -> !y {
  %y = aten.map(%x, %w) {map.op = "mm", map.dims = 1} : !y
  %z = aten.map(%y) {map.op = "relu", map.dims = 1} : !y
  func.return %z : !y
}

// -----

// CHECK-LABEL: @several_indices_run_one_by_one
// CHECK:       aten.slice(%x) {dim = 0, start = 0, end = 1}
// CHECK:       aten.cumsum
// CHECK:       aten.slice(%x) {dim = 0, start = 1, end = 2}
// CHECK:       aten.cumsum
// CHECK-NEXT:  aten.stack
dist.mesh @m = <a = 2>
!t = !dist.tensor<2x4xf32, @m, [_, _]>
func.func @several_indices_run_one_by_one(%x: !t) -> !t {
  %y = aten.map(%x) {map.op = "cumsum", map.dims = 1, dim = 0} : !t
  func.return %y : !t
}
