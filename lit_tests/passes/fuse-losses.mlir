// RUN: shardir-opt %s --fuse | shardir-opt | filecheck %s

!p = tensor<4x8xf32>
!half = tensor<4x8xbf16>
builtin.module attributes {shardir.rank = 0} {
dist.mesh @m = <dp = 1>

// CHECK-LABEL: @whole_rows
// CHECK-NOT:     aten.nll_loss_backward
// CHECK:         aten.exp(%log_p)
// CHECK:         %dx = aten.scatter_add
// CHECK-NEXT:    func.return %dx
func.func @whole_rows(
    %grad: tensor<4xf32>, %log_p: !p, %target: tensor<4xi64>, %unused: tensor<f32>) -> !p {
  %one_hot = aten.nll_loss_backward(%grad, %log_p, %target, %unused) {reduction = 0, ignore_index = -100, weight = none} : !p
  %dx = aten._log_softmax_backward_data(%one_hot, %log_p) {dim = 1, input_dtype = "f32"} : !p
  func.return %dx : !p
}

// CHECK-LABEL: @rows_of_a_split_vocabulary
// CHECK-NOT:     aten.nll_loss_backward
// CHECK:         aten.exp(%log_p)
// CHECK:         %dx = aten.scatter_add
// CHECK-NEXT:    func.return %dx
func.func @rows_of_a_split_vocabulary(
    %grad: tensor<4xf32>, %log_p: !p, %target: tensor<4xi64>, %unused: tensor<f32>) -> !p {
  %one_hot = aten.nll_loss_backward(%grad, %log_p, %target, %unused) {reduction = 0, ignore_index = -100, weight = none} : !p
  %total = aten.sum(%one_hot) {dim = [1], keepdim = true} : tensor<4x1xf32>
  %p = aten.exp(%log_p) : !p
  %scaled = aten.mul(%p, %total) : !p
  %dx = aten.sub(%one_hot, %scaled) : !p
  func.return %dx : !p
}

// CHECK-LABEL: @half_precision_stays
// CHECK-NEXT:    aten.nll_loss_backward
// CHECK-NOT:     aten.scatter_add
// CHECK:         func.return
func.func @half_precision_stays(
    %grad: tensor<4xbf16>, %log_p: !half, %target: tensor<4xi64>, %unused: tensor<bf16>) -> !half {
  %one_hot = aten.nll_loss_backward(%grad, %log_p, %target, %unused) {reduction = 0, ignore_index = -100, weight = none} : !half
  %dx = aten._log_softmax_backward_data(%one_hot, %log_p) {dim = 1, input_dtype = "bf16"} : !half
  func.return %dx : !half
}

// CHECK-LABEL: @class_weights_stay
// CHECK-NEXT:    aten.nll_loss_backward
// CHECK-NOT:     aten.scatter_add
// CHECK:         func.return
func.func @class_weights_stay(
    %grad: tensor<4xf32>, %log_p: !p, %target: tensor<4xi64>, %unused: tensor<f32>, %w: tensor<8xf32>) -> !p {
  %one_hot = aten.nll_loss_backward(%grad, %log_p, %target, %w, %unused) {reduction = 0, ignore_index = -100} : !p
  %dx = aten._log_softmax_backward_data(%one_hot, %log_p) {dim = 1, input_dtype = "f32"} : !p
  func.return %dx : !p
}

// CHECK-LABEL: @a_one_hot_with_another_use_stays
// CHECK-NEXT:    aten.nll_loss_backward
// CHECK-NOT:     aten.scatter_add
// CHECK:         func.return
func.func @a_one_hot_with_another_use_stays(
    %grad: tensor<4xf32>, %log_p: !p, %target: tensor<4xi64>, %unused: tensor<f32>) -> (!p, !p) {
  %one_hot = aten.nll_loss_backward(%grad, %log_p, %target, %unused) {reduction = 0, ignore_index = -100, weight = none} : !p
  %total = aten.sum(%one_hot) {dim = [1], keepdim = true} : tensor<4x1xf32>
  %p = aten.exp(%log_p) : !p
  %scaled = aten.mul(%p, %total) : !p
  %dx = aten.sub(%one_hot, %scaled) : !p
  func.return %dx, %one_hot : !p, !p
}
}
