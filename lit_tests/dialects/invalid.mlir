// RUN: shardir-opt %s --split-input-file --verify-diagnostics

dist.mesh @m = <dp = 2, tp = 2>
// expected-error @+1 {{unknown axis 'xp'}}
func.func @main(%x: !dist.tensor<8xf32, @m, [xp]>) {
  func.return
}

// -----

dist.mesh @m = <dp = 2, tp = 2>
// expected-error @+1 {{axis 'tp' is repeated}}
func.func @main(%x: !dist.tensor<8xf32, @m, [tp], partial<sum: tp>>) {
  func.return
}

// -----

dist.mesh @m = <dp = 2, tp = 2>
// expected-error @+1 {{the layout has 1 dims, but the tensor [8, 4] has rank 2}}
func.func @main(%x: !dist.tensor<8x4xf32, @m, [tp]>) {
  func.return
}

// -----

dist.mesh @m = <dp = 2, tp = 2>
// expected-error @+1 {{the factors multiply to 6}}
func.func @main(%x: !dist.tensor<8xf32, @m, [(3, 2:tp)]>) {
  func.return
}

// -----

dist.mesh @m = <dp = 2, tp = 2>
// expected-error @+1 {{unknown reduction 'avg'}}
func.func @main(%x: !dist.tensor<8xf32, @m, [_], partial<avg: tp>>) {
  func.return
}

// -----

dist.mesh @m = <dp = 2, tp = 2>
// expected-error @+1 {{dp = 2 is outside the mesh}}
func.func @main(%x: !dist.tensor<8xf32, @m[dp = 2], [_]>) {
  func.return
}

// -----

dist.mesh @m = <dp = 2, tp = 2>
// expected-error @+1 {{unknown mesh @other}}
func.func @main(%x: !dist.tensor<8xf32, @other, [_]>) {
  func.return
}

// -----

dist.mesh @m = <dp = 2, tp = 2>
// expected-error @+1 {{for one that varies, declare a dist.symbol}}
func.func @main(%x: tensor<?x4xf32>) {
  func.return
}

// -----

dist.mesh @m = <dp = 2, tp = 2>
// expected-error @+1 {{the tensor is too large}}
func.func @main(%x: tensor<99999999999x99999999999xf32>) {
  func.return
}

// -----

dist.mesh @m = <dp = 2, tp = 2>
// expected-error @+1 {{expected a tensor or f64}}
func.func @main(%x: index) {
  func.return
}

// -----

// expected-error @+1 {{the mesh is too large}}
dist.mesh @m = <dp = 1024, tp = 1024>

// -----

// expected-error @+1 {{ranks must list each of 0 to 1 once}}
dist.mesh @m = <dp = 2> ranks [1, 1]

// -----

dist.mesh @m = <dp = 2, tp = 2>
// expected-error @+1 {{a program has one mesh}}
dist.mesh @n = <dp = 4>

// -----

// expected-error @+1 {{format version 4}}
builtin.module attributes {shardir.version = 4} {
  dist.something_new
}

// -----

// expected-error @+1 {{zero=7 is not valid}}
builtin.module attributes {shardir.zero = 7} {
}

// -----

// expected-error @+1 {{must be one block that ends in func.return}}
func.func @main() {
}

// -----

// expected-error @+1 {{must stand in a function}}
%0 = aten.full() {fill_value = 0} : tensor<f32>

// -----

func.func @main(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{unknown op 'aten.gellu'; did you mean 'aten.gelu'?}}
  %0 = aten.gellu(%x) : tensor<4x8xf32>
  func.return
}

// -----

func.func @main(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{%y is used before it is defined}}
  %0 = aten.neg(%y) : tensor<4x8xf32>
  func.return
}

// -----

func.func @main(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{not defined before it}}
  %0 = "aten.neg"(%0) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  func.return
}

// -----

func.func @main(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{do not fit this op}}
  %0 = aten.mm(%x, %x) : tensor<4x8xf32>
  func.return
}

// -----

func.func @main(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{the result needs a layout}}
  %0 = dist.reshard %x : tensor<4x8xf32>
  func.return
}
