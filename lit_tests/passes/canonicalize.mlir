// RUN: shardir-opt %s --split-input-file --canonicalize | filecheck %s

// CHECK-LABEL: @view_chains_fold
// CHECK-NEXT:  func.return %x, %x
dist.mesh @m = <dp = 2>
func.func @view_chains_fold(%x: tensor<2x3x4xf32>) -> (tensor<2x3x4xf32>, tensor<2x3x4xf32>) {
  %flat = aten.view(%x) : tensor<6x4xf32>
  %back = aten.view(%flat) : tensor<2x3x4xf32>
  %there = aten.permute(%x) {dims = [1, 2, 0]} : tensor<3x4x2xf32>
  %home = aten.permute(%there) {dims = [2, 0, 1]} : tensor<2x3x4xf32>
  func.return %back, %home : tensor<2x3x4xf32>, tensor<2x3x4xf32>
}

// -----

// CHECK-LABEL: @twins_merge_within_a_phase
// CHECK-NEXT:  %a = aten.exp
// CHECK-NEXT:  %c = aten.exp
// CHECK-NEXT:  func.return %a, %a, %c
dist.mesh @m = <dp = 2>
func.func @twins_merge_within_a_phase(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {
  %a = aten.exp(%x) : tensor<4xf32>
  %b = aten.exp(%x) : tensor<4xf32>
  %c = aten.exp(%x) {origin = #dist.origin<backward>} : tensor<4xf32>
  func.return %a, %b, %c : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
}

// -----

// CHECK-LABEL: @random_ops_stay_apart
// CHECK-NEXT:  %in_order = aten.rand
// CHECK-NEXT:  %a = aten.rand
// CHECK-NEXT:  %b = aten.rand
dist.mesh @m = <dp = 2>
func.func @random_ops_stay_apart() -> (tensor<4xf32>, tensor<4xf32>) {
  %unused = aten.rand() : tensor<4xf32>
  %in_order = aten.rand() {replicated = true} : tensor<4xf32>
  %a = aten.rand() : tensor<4xf32>
  %b = aten.rand() : tensor<4xf32>
  func.return %a, %b : tensor<4xf32>, tensor<4xf32>
}

// -----

// CHECK-LABEL: @two_views_become_one
// CHECK-NEXT:  %b = aten.permute(%x) {dims = [2, 0, 1]}
// CHECK-NEXT:  %d = aten.view(%b) : tensor<24xf32>
// CHECK-NEXT:  func.return
dist.mesh @m = <dp = 2>
func.func @two_views_become_one(%x: tensor<2x3x4xf32>) -> tensor<24xf32> {
  %a = aten.permute(%x) {dims = [1, 2, 0]} : tensor<3x4x2xf32>
  %b = aten.permute(%a) {dims = [1, 2, 0]} : tensor<4x2x3xf32>
  %c = aten.view(%b) : tensor<8x3xf32>
  %d = aten.view(%c) : tensor<24xf32>
  func.return %d : tensor<24xf32>
}

// -----

// CHECK-LABEL: @unused_ops_go_unless_they_have_a_layout
// CHECK-NEXT:  %a = aten.exp
// CHECK-NEXT:  %twin = aten.exp
// CHECK-NEXT:  %same = aten.view
// CHECK-NEXT:  func.return
dist.mesh @m = <dp = 2>
func.func @unused_ops_go_unless_they_have_a_layout(%x: tensor<4xf32>) {
  %feeds_unused = aten.sin(%x) : tensor<4xf32>
  %unused = aten.cos(%feeds_unused) : tensor<4xf32>
  %a = aten.exp(%x) : !dist.tensor<4xf32, @m, [dp]>
  %twin = aten.exp(%x) : !dist.tensor<4xf32, @m, [dp]>
  %same = aten.view(%x) : !dist.tensor<4xf32, @m, [dp]>
  func.return
}

// -----

// CHECK-LABEL: @startup
// CHECK-NEXT:  %unused = aten.full
// CHECK-NEXT:  %given = dist.given
// CHECK-NEXT:  %same = aten.view
dist.mesh @m = <dp = 2>
dist.state @w parameter : tensor<4xf32>
func.func @startup() {
  %unused = aten.full() {fill_value = 0} : tensor<4xf32>
  %given = dist.given @w
  %same = aten.view(%given) : tensor<4xf32>
  dist.persist %same as @w
  func.return
}

// -----

// CHECK-LABEL: @the_backward_pass_takes_the_forwards_maximum
// CHECK-NEXT:  %a = aten.abs(%x)
// CHECK-NEXT:  %largest = aten.max(%a)
// CHECK-NEXT:  func.return %largest, %largest
func.func @the_backward_pass_takes_the_forwards_maximum(%x: tensor<2x3xf32>) -> (tensor<f32>, tensor<f32>) {
  %a = aten.abs(%x) : tensor<2x3xf32>
  %largest = aten.max(%a) : tensor<f32>
  %flat = aten.view(%x) {origin = #dist.origin<backward "">} : tensor<6xf32>
  %b = aten.abs(%flat) {origin = #dist.origin<backward "">} : tensor<6xf32>
  %again = aten.max(%b) {origin = #dist.origin<backward "">} : tensor<f32>
  func.return %largest, %again : tensor<f32>, tensor<f32>
}
