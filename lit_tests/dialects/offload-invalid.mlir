// RUN: shardir-opt %s --split-input-file --verify-diagnostics

dist.mesh @m = <dp = 2>
func.func @main(%x: !dist.tensor<8xf32, @m, [dp]>) {
  // expected-error @+1 {{the type must stay}}
  %y = dist.fetch(%x) : !dist.tensor<8xf32, @m, [_]>
  func.return
}

// -----

dist.mesh @m = <dp = 2>
!rows = !dist.tensor<8xf32, @m, [dp]>
func.func @main(%x: !rows) -> !rows {
  // expected-error @+1 {{dist.wait}}
  %y = dist.fetch(%x) {async = true} : !rows
  func.return %y : !rows
}
