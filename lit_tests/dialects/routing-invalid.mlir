// RUN: shardir-opt %s --split-input-file --verify-diagnostics --verify-sharding

dist.mesh @m = <dp = 2, ep = 2>
func.func @main(%ids: !dist.tensor<64xi64, @m, [ep]>) {
  // expected-error @+1 {{the sorted rows must be a product of 3 experts and their slots}}
  %route, %own = dist.route(%ids) {experts = 3} : !dist.tensor<64xi64, @m, [ep]>, !dist.tensor<64xi64, @m, [ep]>
  func.return
}

// -----

dist.mesh @m = <dp = 2, ep = 2>
func.func @main(%ids: !dist.tensor<64xi64, @m, [dp]>) {
  // expected-error @+1 {{the same axes must split the rows of [dp] and of [ep]}}
  %route, %own = dist.route(%ids) {experts = 4} : !dist.tensor<64xi64, @m, [dp]>, !dist.tensor<64xi64, @m, [ep]>
  func.return
}

// -----

dist.mesh @m = <dp = 2, ep = 2>
func.func @main(%ids: !dist.tensor<64xi64, @m, [ep]>, %x: !dist.tensor<64x8xf32, @m, [_, _]>) {
  %route, %own = dist.route(%ids) {experts = 4} : !dist.tensor<64xi64, @m, [ep]>, !dist.tensor<64xi64, @m, [ep]>
  // expected-error @+1 {{dist.dispatch needs the operands ([ep, _]; [ep]), not ([_, _]; [ep])}}
  %sent = dist.dispatch(%x, %route) {experts = 4} : !dist.tensor<64x8xf32, @m, [ep, _]>
  func.return
}

// -----

dist.mesh @m = <dp = 2, ep = 2>
func.func @main(%ids: !dist.tensor<64xi64, @m, [ep]>, %x: !dist.tensor<64x8xf32, @m, [ep, _]>) {
  %route, %own = dist.route(%ids) {experts = 4} : !dist.tensor<64xi64, @m, [ep]>, !dist.tensor<64xi64, @m, [ep]>
  %sent = dist.dispatch(%x, %route) {experts = 4} : !dist.tensor<64x8xf32, @m, [ep, _]>
  // expected-error @+1 {{dist.all_gather cannot take rows that are sorted by expert}}
  %all = dist.all_gather %sent : !dist.tensor<64x8xf32, @m, [_, _]>
  func.return
}
