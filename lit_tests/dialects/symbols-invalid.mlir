// RUN: shardir-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{unknown symbol B; declare it with dist.symbol before its first use}}
func.func @main(%x: !dist.tensor<B x 4 x f32>) {
  func.return
}

// -----

// expected-error @+1 {{the example of B, 9, is outside its bounds, 1 to 8}}
dist.symbol B {example = 9, max = 8}

// -----

// expected-error @+1 {{a symbol has an 'example'}}
dist.symbol B {max = 8}

// -----

// expected-error @+1 {{min cannot name a symbol}}
dist.symbol min {example = 4}

// -----

dist.symbol B {example = 4}
// expected-error @+1 {{symbol B is declared twice}}
dist.symbol B {example = 4}

// -----

dist.symbol B {example = 4}
// expected-error @+1 {{a size is an integer, but div(B, 2) is not}}
func.func @main(%x: !dist.tensor<div(B, 2) x f32>) {
  func.return
}

// -----

dist.symbol B {example = 4}
// expected-error @+1 {{state must have fixed sizes}}
dist.state @w buffer : !dist.tensor<B x f32>

// -----

dist.symbol B {example = 4}
dist.symbol S {example = 5}
func.func @main(%x: !dist.tensor<B x f32>, %y: !dist.tensor<S x f32>) {
  // expected-error @+1 {{the shapes ([B], [S]) -> ([B]) do not fit this op}}
  %z = aten.add(%x, %y) : !dist.tensor<B x f32>
  func.return
}

// -----

dist.symbol B {example = 4}
dist.mesh @m = <dp = 2>
// expected-error @+1 {{the factors multiply to 2*B, but the dim has size 3*B}}
func.func @main(%x: !dist.tensor<3*B x f32, @m, [(B:dp, 2)]>) {
  func.return
}
