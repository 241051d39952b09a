// RUN: shardir-opt %s --split-input-file --recompute="modules=block*" --recompute | filecheck %s

// block.inner matches too, but is no region of its own, so its result is not kept.
// CHECK-LABEL: @the_outermost_match_is_the_region
// CHECK:       %loss =
// CHECK-NEXT:  %[[A:.*]] = aten.sin(%x) {origin = #dist.origin<backward
// CHECK-NEXT:  %g = aten.mul(%y, %[[A]])
dist.mesh @m = <dp = 2>
func.func @the_outermost_match_is_the_region(%x: tensor<4xf32>) {
  %a = aten.sin(%x) {origin = #dist.origin<forward "block.inner">} : tensor<4xf32>
  %y = aten.exp(%a) {origin = #dist.origin<forward "block">} : tensor<4xf32>
  %loss = aten.sum(%y) : tensor<f32>
  %g = aten.mul(%y, %a) {origin = #dist.origin<backward "block">} : tensor<4xf32>
  func.return
}

// -----

// What the first call gives to the second is kept.
// CHECK-LABEL: @each_call_is_a_region
// CHECK:       %second =
// CHECK-NEXT:  %g = aten.neg(%first)
dist.mesh @m = <dp = 2>
func.func @each_call_is_a_region(%x: tensor<4xf32>) {
  %first = aten.sin(%x) {origin = #dist.origin<forward "block">} : tensor<4xf32>
  %between = aten.exp(%x) {origin = #dist.origin<forward "other">} : tensor<4xf32>
  %second = aten.mul(%first, %between) {origin = #dist.origin<forward "block">} : tensor<4xf32>
  %g = aten.neg(%first) {origin = #dist.origin<backward "block">} : tensor<4xf32>
  func.return
}

// -----

// CHECK-LABEL: @a_random_op_without_a_site_is_kept
// CHECK:       %y =
// CHECK-NEXT:  %g = aten.mul(%x, %mask)
dist.mesh @m = <dp = 2>
func.func @a_random_op_without_a_site_is_kept(%x: tensor<4xf32>) {
  %mask = aten.bernoulli() {p = 0.5, origin = #dist.origin<forward "block">} : tensor<4xf32>
  %y = aten.mul(%x, %mask) {origin = #dist.origin<forward "block">} : tensor<4xf32>
  %g = aten.mul(%x, %mask) {origin = #dist.origin<backward "block">} : tensor<4xf32>
  func.return
}
