// RUN: shardir-opt %s --split-input-file --verify-diagnostics

dist.mesh @m = <cp = 2>
!uneven = !dist.tensor<5xf32, @m, [cp]>
func.func @uneven_shift(%x: !uneven) {
  // expected-error @+1 {{one axis must split 'dim' evenly, in every operand; use dist.resize first}}
  %y = dist.shift(%x) {dim = 0, by = 1} : !uneven
  func.return
}

// -----

dist.mesh @m = <cp = 2>
func.func @shift_to_another_type(%x: !dist.tensor<4xf32, @m, [cp]>) {
  // expected-error @+1 {{results of the same types}}
  %y = dist.shift(%x) {dim = 0, by = 1} : !dist.tensor<4xf32, @m, [_]>
  func.return
}

// -----

dist.mesh @m = <cp = 2>
func.func @resize_that_would_move_elements(%x: !dist.tensor<5xf32, @m, [cp]>) {
  // expected-error @+1 {{one length must be the other, rounded up to a multiple of 2}}
  %y = dist.resize(%x) {dim = 0} : !dist.tensor<8xf32, @m, [cp]>
  func.return
}

// -----

dist.mesh @m = <cp = 2>
!x = tensor<1x1x4x2xf32>
func.func @comparison_of_two_keys(%x: !x, %ids: tensor<1x4xi64>) {
  // expected-error @+1 {{each entry of 'compare' needs integers of shape [..., queries, 1], then of [..., 1, keys]}}
  %out, %lse = aten.attention(%x, %x, %x, %ids, %ids) {attn_mask = none, compare = ["eq"]} : !x, tensor<1x1x4xf32>
  func.return
}
