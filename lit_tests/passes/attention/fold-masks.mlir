// RUN: shardir-opt %s --fold-masks | filecheck %s

dist.mesh @m = <dp = 2>
!x = tensor<2x1x8x4xf32>
!lse = tensor<2x1x8xf32>

// The backward gets the same masks, and the ops that made the dense one are gone.
// CHECK-LABEL: @positions_become_a_band
// CHECK-NEXT:  aten.attention(%x, %x, %x) {is_causal = true, triu = -2}
// CHECK-NEXT:  aten.attention_backward(%x, %x, %x, %x, %out, %lse) {is_causal = true, triu = -2}
func.func @positions_become_a_band(%x: !x) -> !x {
  %keys = aten.arange() {start = 0, end = 8} : tensor<8xi64>
  %queries = aten.view(%keys) : tensor<8x1xi64>
  %past = aten.le(%keys, %queries) : tensor<8x8xi1>
  %distance = aten.sub(%queries, %keys) : tensor<8x8xi64>
  %near = aten.lt(%distance) {other = 3} : tensor<8x8xi1>
  %seen = aten.bitwise_and(%past, %near) : tensor<8x8xi1>
  %out, %lse = aten.attention(%x, %x, %x, %seen) : !x, !lse
  %dq, %dk, %dv = aten.attention_backward(%x, %x, %x, %x, %out, %lse, %seen) : !x, !x, !x
  func.return %dq : !x
}

// CHECK-LABEL: @padding_keeps_one_row
// CHECK-NEXT:  aten.attention(%x, %x, %x, %present) {is_causal = true}
func.func @padding_keeps_one_row(%x: !x, %present: tensor<2x1x1x8xi1>) -> !x {
  %ones = aten.full() {fill_value = true} : tensor<8x8xi1>
  %past = aten.tril(%ones) {diagonal = 0} : tensor<8x8xi1>
  %seen = aten.logical_and(%past, %present) : tensor<2x1x8x8xi1>
  %zero = aten.full() {fill_value = 0.0} : tensor<f32>
  %hidden = aten.full() {fill_value = 0xFFF0000000000000 : f64} : tensor<f32>
  %mask = aten.where(%seen, %zero, %hidden) : tensor<2x1x8x8xf32>
  %out, %lse = aten.attention(%x, %x, %x, %mask) : !x, !lse
  func.return %out : !x
}

// CHECK-LABEL: @documents_become_a_comparison
// CHECK:       aten.attention(%x, %x, %x, %rows, %columns) {is_causal = false, attn_mask = none, compare = ["eq"]}
func.func @documents_become_a_comparison(%x: !x, %ids: tensor<2x8xi64>) -> !x {
  %rows = aten.view(%ids) : tensor<2x1x8x1xi64>
  %columns = aten.view(%ids) : tensor<2x1x1x8xi64>
  %seen = aten.eq(%rows, %columns) : tensor<2x1x8x8xi1>
  %out, %lse = aten.attention(%x, %x, %x, %seen) : !x, !lse
  func.return %out : !x
}

// CHECK-LABEL: @a_sum_of_additive_masks
// CHECK-NEXT:  %[[PRESENT:.*]] = aten.logical_not(%padding)
// CHECK-NEXT:  aten.attention(%x, %x, %x, %[[PRESENT]]) {is_causal = true}
func.func @a_sum_of_additive_masks(%x: !x, %padding: tensor<2x1x1x8xi1>) -> !x {
  %hidden = aten.full() {fill_value = 0xFFF0000000000000 : f64} : tensor<8x8xf32>
  %future = aten.triu(%hidden) {diagonal = 1} : tensor<8x8xf32>
  %zeros = aten.full() {fill_value = 0.0} : tensor<2x1x1x8xf32>
  %padded = aten.masked_fill(%zeros, %padding) {value = 0xFFF0000000000000 : f64} : tensor<2x1x1x8xf32>
  %mask = aten.add(%future, %padded) : tensor<2x1x8x8xf32>
  %out, %lse = aten.attention(%x, %x, %x, %mask) : !x, !lse
  func.return %out : !x
}

// CHECK-LABEL: @a_union_stays
// CHECK:       aten.attention(%x, %x, %x, %seen) :
func.func @a_union_stays(%x: !x, %prefix: tensor<8xi1>) -> !x {
  %ones = aten.full() {fill_value = true} : tensor<8x8xi1>
  %past = aten.tril(%ones) {diagonal = 0} : tensor<8x8xi1>
  %seen = aten.logical_or(%past, %prefix) : tensor<8x8xi1>
  %out, %lse = aten.attention(%x, %x, %x, %seen) : !x, !lse
  func.return %out : !x
}

// A query that sees no key then gets the mean of the values, where a boolean mask would give it zeros.
// CHECK-LABEL: @padding_by_a_finite_number_stays
// CHECK:       aten.attention(%x, %x, %x, %mask) :
func.func @padding_by_a_finite_number_stays(%x: !x, %padding: tensor<2x1x1x8xi1>) -> !x {
  %zeros = aten.full() {fill_value = 0.0} : tensor<2x1x8x8xf32>
  %mask = aten.masked_fill(%zeros, %padding) {value = -3.4e38} : tensor<2x1x8x8xf32>
  %out, %lse = aten.attention(%x, %x, %x, %mask) : !x, !lse
  func.return %out : !x
}

// CHECK-LABEL: @an_op_with_a_layout_stays
// CHECK:       aten.attention(%x, %x, %x, %past) :
func.func @an_op_with_a_layout_stays(%x: !x) {
  %ones = aten.full() {fill_value = true} : tensor<8x8xi1>
  %past = aten.tril(%ones) {diagonal = 0} : tensor<8x8xi1>
  %out, %lse = aten.attention(%x, %x, %x, %past) : !dist.tensor<2x1x8x4xf32, @m, [dp, _, _, _]>, !lse
  func.return
}
