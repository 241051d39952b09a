// RUN: shardir-opt %s --split-input-file --verify-diagnostics

dist.mesh @m = <a = 2>
!t = !dist.tensor<8xf32, @m, [a]>
func.func @main(%x: !t) {
  // expected-error @+1 {{the run [0, 1, 8, 1] does not lie within its source}}
  %y = dist.halo(%x) {dim = 0, runs = [[0, 1, 8, 1]]} : !t
  func.return
}

// -----

dist.mesh @m = <a = 2>
!t = !dist.tensor<8xf32, @m, [a]>
func.func @main(%x: !t) {
  // expected-error @+1 {{a run is [source, start, length, step]}}
  %y = dist.halo_sum(%x) {dim = 0, runs = [[0, 8]]} : !t
  func.return
}

// -----

dist.mesh @m = <a = 2>
func.func @main(%x: !dist.tensor<8xf32, @m, [a]>) {
  // expected-error @+1 {{'dim' is whole or in blocks}}
  %y = dist.halo(%x) {dim = 0, runs = [[0, 0, 8, 1]]} : !dist.tensor<8xf32, @m, [(2, 4:a)]>
  func.return
}

// -----

dist.mesh @m = <a = 2>
!t = !dist.tensor<8xf32, @m, [_], partial<sum: a>>
func.func @main(%x: !t) {
  // expected-error @+1 {{only with a fill of 0}}
  %y = dist.halo(%x) {dim = 0, runs = [[0, 1, 7, 1]], fill = 1.0} : !t
  func.return
}

// -----

dist.mesh @m = <a = 2>
func.func @main(%x: tensor<2x8xf32>) {
  // expected-error @+1 {{'map.op' must name an aten op, such as 'mm'; did you mean 'relu'?}}
  %y = aten.map(%x) {map.op = "rellu", map.dims = 1} : tensor<2x8xf32>
  func.return
}

// -----

dist.mesh @m = <a = 2>
func.func @main(%x: tensor<2x8xf32>, %y: tensor<3x8xf32>) {
  // expected-error @+1 {{dim 0 must have one fixed size in the results}}
  %z = aten.map(%x, %y) {map.op = "add", map.dims = 1} : tensor<2x8xf32>
  func.return
}

// -----

dist.mesh @m = <a = 2>
func.func @main(%x: tensor<2x4x8xf32>) {
  // expected-error @+1 {{do not fit this op}}
  %z = aten.map(%x, %x) {map.op = "mm", map.dims = 1} : tensor<2x4x8xf32>
  func.return
}
