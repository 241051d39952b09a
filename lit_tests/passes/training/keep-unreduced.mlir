// RUN: shardir-opt %s --split-input-file -p keep-unreduced | filecheck %s

// A gradient is returned as the partial sum that it was. The loss before it is still reduced.
builtin.module attributes {shardir.gradients = ["w"], shardir.unreduced = true} {
  dist.mesh @m = <dp = 2>
  func.func @step(%x: !dist.tensor<8x4xf32, @m, [dp, _]>)
      -> (!dist.tensor<f32, @m, []>, !dist.tensor<4xf32, @m, [_]>) {
    %sum = aten.sum(%x) {dim = [0, 1]} : !dist.tensor<f32, @m, [], partial<sum: dp>>
    %loss = dist.reshard %sum : !dist.tensor<f32, @m, []>
    %partial = aten.sum(%x) {dim = [0]} : !dist.tensor<4xf32, @m, [_], partial<sum: dp>>
    %gradient = dist.reshard %partial : !dist.tensor<4xf32, @m, [_]>
    func.return %loss, %gradient : !dist.tensor<f32, @m, []>, !dist.tensor<4xf32, @m, [_]>
  }
}
// CHECK:      %loss = dist.reshard
// CHECK-NOT:  dist.reshard
// CHECK:      func.return %loss, %partial

// -----

// Without `shardir.unreduced`, nothing changes.
builtin.module attributes {shardir.gradients = ["w"]} {
  dist.mesh @m = <dp = 2>
  func.func @step(%x: !dist.tensor<8x4xf32, @m, [dp, _]>) -> !dist.tensor<4xf32, @m, [_]> {
    %partial = aten.sum(%x) {dim = [0]} : !dist.tensor<4xf32, @m, [_], partial<sum: dp>>
    %gradient = dist.reshard %partial : !dist.tensor<4xf32, @m, [_]>
    func.return %gradient : !dist.tensor<4xf32, @m, [_]>
  }
}
// CHECK:      func.return %gradient : !dist.tensor<4xf32, @m, [_]>
