// RUN: shardir-opt %s --split-input-file --verify-diagnostics

dist.mesh @m = <dp = 1>
func.func @main(%p: tensor<4xf32>, %lr: f64) -> tensor<4xf32> {
  // expected-error @below {{expected update = "sgd" or "adam"}}
  %q = optim.fused(%p, %p, %lr) {update = "lion", width = 1, shared = ["lr"]} : tensor<4xf32>
  func.return %q : tensor<4xf32>
}

// -----

dist.mesh @m = <dp = 1>
func.func @main(%p: tensor<4xf32>, %lr: f64) -> tensor<4xf32> {
  // expected-error @below {{width + 1 operands for each update}}
  %q = optim.fused(%p, %p, %p, %lr) {update = "sgd", width = 1, shared = ["lr"]} : tensor<4xf32>
  func.return %q : tensor<4xf32>
}

// -----

dist.mesh @m = <dp = 1>
func.func @main(%p: tensor<4xf32>, %short: tensor<2xf32>, %lr: f64) -> tensor<4xf32> {
  // expected-error @below {{do not fit this op}}
  %q = optim.fused(%p, %short, %lr) {update = "sgd", width = 1, shared = ["lr"]} : tensor<4xf32>
  func.return %q : tensor<4xf32>
}

// -----

dist.mesh @m = <dp = 1>
func.func @main(%p: tensor<4xf32>, %lr: f64) -> tensor<4xf32> {
  // expected-error @below {{the shared operands are lr}}
  %q = optim.fused(%p, %p, %lr) {update = "sgd", width = 1, shared = ["momentum"]} : tensor<4xf32>
  func.return %q : tensor<4xf32>
}
