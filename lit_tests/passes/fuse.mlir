// RUN: shardir-opt %s --fuse | filecheck %s
// RUN: shardir-opt %s --fuse | shardir-opt --fuse | filecheck %s

// Products, autograd's leftovers and updates. Norms and losses have files of their own.
builtin.module attributes {shardir.rank = 0} {
dist.mesh @m = <dp = 2>

// CHECK-LABEL: @a_bias_joins_its_product
// CHECK-NEXT:    %[[SUM:.*]] = aten.addmm(%b, %x, %w) : tensor<6x4xf32>
// CHECK-NEXT:    %y = aten.view(%[[SUM]]) : tensor<2x3x4xf32>
// CHECK-NEXT:    func.return %y
func.func @a_bias_joins_its_product(%x: tensor<6x8xf32>, %w: tensor<8x4xf32>, %b: tensor<4xf32>) -> tensor<2x3x4xf32> {
  %p = aten.mm(%x, %w) : tensor<6x4xf32>
  %v = aten.view(%p) : tensor<2x3x4xf32>
  %y = aten.add(%v, %b) : tensor<2x3x4xf32>
  func.return %y : tensor<2x3x4xf32>
}

// CHECK-LABEL: @a_transposed_product_swaps_its_factors
// CHECK-NEXT:    %[[WT:.*]] = aten.permute(%w)
// CHECK-NEXT:    %y = aten.addmm(%total, %[[WT]], %xt) : tensor<4x6xf32>
// CHECK-NEXT:    func.return %y
func.func @a_transposed_product_swaps_its_factors(%xt: tensor<8x6xf32>, %w: tensor<8x4xf32>, %total: tensor<4x6xf32>)
    -> tensor<4x6xf32> {
  %x = aten.permute(%xt) {dims = [1, 0]} : tensor<6x8xf32>
  %p = aten.mm(%x, %w) : tensor<6x4xf32>
  %t = aten.permute(%p) {dims = [1, 0]} : tensor<4x6xf32>
  %y = aten.add(%total, %t) : tensor<4x6xf32>
  func.return %y : tensor<4x6xf32>
}

// CHECK-LABEL: @a_pointwise_product_joins_its_sum
// CHECK-NEXT:    %y = aten.addcmul(%c, %a, %b)
// CHECK-NEXT:    func.return %y
func.func @a_pointwise_product_joins_its_sum(%a: tensor<4xf32>, %b: tensor<4xf32>, %c: tensor<4xf32>) -> tensor<4xf32> {
  %p = aten.mul(%a, %b) : tensor<4xf32>
  %y = aten.add(%c, %p) : tensor<4xf32>
  func.return %y : tensor<4xf32>
}

// CHECK-LABEL: @a_product_stays_if_it_is_shared_scaled_or_of_another_dtype
// CHECK-NOT:     aten.addmm
// CHECK-NOT:     aten.addcmul
// CHECK:         func.return
func.func @a_product_stays_if_it_is_shared_scaled_or_of_another_dtype(%x: tensor<4x4xf32>, %half: tensor<4x4xbf16>)
    -> (tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>) {
  %shared = aten.mm(%x, %x) : tensor<4x4xf32>
  %a = aten.add(%shared, %x) : tensor<4x4xf32>
  %p = aten.mm(%x, %x) : tensor<4x4xf32>
  %b = aten.add(%x, %p) {alpha = 2} : tensor<4x4xf32>
  %q = aten.mul(%half, %half) : tensor<4x4xbf16>
  %c = aten.add(%x, %q) : tensor<4x4xf32>
  func.return %shared, %a, %b, %c : tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>
}

// CHECK-LABEL: @a_term_that_is_broadcast_along_a_folded_dim_stays_apart
// CHECK-NOT:     aten.addmm
// CHECK:         func.return
func.func @a_term_that_is_broadcast_along_a_folded_dim_stays_apart(%x: tensor<6x6xf32>, %b: tensor<3x6xf32>)
    -> tensor<2x3x6xf32> {
  %p = aten.mm(%x, %x) : tensor<6x6xf32>
  %v = aten.view(%p) : tensor<2x3x6xf32>
  %y = aten.add(%v, %b) : tensor<2x3x6xf32>
  func.return %y : tensor<2x3x6xf32>
}

// CHECK-LABEL: @small_powers
// CHECK-NEXT:    %two = aten.mul(%x, %x)
// CHECK-NEXT:    %three = aten.pow(%x)
// CHECK-NEXT:    %widened = aten.pow(%n)
// CHECK-NEXT:    func.return %x, %two, %three, %widened
func.func @small_powers(%x: tensor<4xf32>, %n: tensor<4xi64>)
    -> (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {
  %one = aten.pow(%x) {exponent = 1} : tensor<4xf32>
  %two = aten.pow(%x) {exponent = 2} : tensor<4xf32>
  %three = aten.pow(%x) {exponent = 3} : tensor<4xf32>
  %widened = aten.pow(%n) {exponent = 1.0} : tensor<4xf32>
  func.return %one, %two, %three, %widened : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
}

// CHECK-LABEL: @a_number_scales_before_the_expansion_but_a_tensor_does_not
// CHECK-NEXT:    %e = aten.expand(%x)
// CHECK-NEXT:    %[[SMALL:.*]] = aten.div(%x) {other = 8} : tensor<4x1xf32>
// CHECK-NEXT:    %a = aten.expand(%[[SMALL]]) : tensor<4x8xf32>
// CHECK-NEXT:    %b = aten.mul(%e, %t)
func.func @a_number_scales_before_the_expansion_but_a_tensor_does_not(%x: tensor<4x1xf32>, %t: tensor<4x8xf32>)
    -> (tensor<4x8xf32>, tensor<4x8xf32>) {
  %e = aten.expand(%x) : tensor<4x8xf32>
  %a = aten.div(%e) {other = 8} : tensor<4x8xf32>
  %b = aten.mul(%e, %t) : tensor<4x8xf32>
  func.return %a, %b : tensor<4x8xf32>, tensor<4x8xf32>
}

// CHECK-LABEL: @padded_slices_that_tile_are_concatenated
// CHECK-NEXT:    %y = aten.cat(%a, %b, %c) {dim = 0} : tensor<6xf32>
// CHECK-NEXT:    func.return %y
func.func @padded_slices_that_tile_are_concatenated(%a: tensor<2xf32>, %b: tensor<2xf32>, %c: tensor<2xf32>)
    -> tensor<6xf32> {
  %pc = aten.slice_backward(%c) {dim = 0, start = 4, end = 6, step = 1} : tensor<6xf32>
  %pa = aten.slice_backward(%a) {dim = 0, start = 0, end = 2, step = 1} : tensor<6xf32>
  %pb = aten.slice_backward(%b) {dim = 0, start = 2, end = 4, step = 1} : tensor<6xf32>
  %s = aten.add(%pc, %pa) : tensor<6xf32>
  %y = aten.add(%s, %pb) : tensor<6xf32>
  func.return %y : tensor<6xf32>
}

// CHECK-LABEL: @padded_slices_that_overlap_stay
// CHECK-NOT:     aten.cat
// CHECK:         func.return
func.func @padded_slices_that_overlap_stay(%a: tensor<2xf32>) -> tensor<4xf32> {
  %left = aten.slice_backward(%a) {dim = 0, start = 0, end = 2, step = 1} : tensor<4xf32>
  %right = aten.slice_backward(%a) {dim = 0, start = 1, end = 3, step = 1} : tensor<4xf32>
  %y = aten.add(%left, %right) : tensor<4xf32>
  func.return %y : tensor<4xf32>
}

// CHECK-LABEL: @updates_that_are_alike_become_one
// CHECK-NEXT:    optim.fused(%a, %g, %b, %g, %lr) {update = "sgd", width = 1, shared = ["lr"]} : tensor<4xf32>, tensor<4xf32>
// CHECK-NEXT:    optim.fused(%c, %g, %other_lr)
// CHECK-NEXT:    func.return
func.func @updates_that_are_alike_become_one(
    %a: tensor<4xf32>, %b: tensor<4xf32>, %c: tensor<4xf32>, %g: tensor<4xf32>, %lr: f64, %other_lr: f64)
    -> (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {
  %x = optim.sgd(%a, %g, %lr) : tensor<4xf32>
  %z = optim.sgd(%c, %g, %other_lr) : tensor<4xf32>
  %y = optim.sgd(%b, %g, %lr) : tensor<4xf32>
  func.return %x, %y, %z : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
}

// CHECK-LABEL: @an_update_that_reads_another_stays_after_it
// CHECK-NEXT:    %[[FIRST:.*]] = optim.fused(%a, %g, %lr)
// CHECK-NEXT:    optim.fused(%[[FIRST]], %g, %lr)
func.func @an_update_that_reads_another_stays_after_it(%a: tensor<4xf32>, %g: tensor<4xf32>, %lr: f64) -> tensor<4xf32> {
  %x = optim.sgd(%a, %g, %lr) : tensor<4xf32>
  %y = optim.sgd(%x, %g, %lr) : tensor<4xf32>
  func.return %y : tensor<4xf32>
}
}
