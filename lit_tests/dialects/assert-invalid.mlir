// RUN: shardir-opt %s --verify-diagnostics

// A program can raise only an ordinary error.
dist.mesh @m = <dp = 2>
func.func @step(%x: tensor<i1>) -> tensor<i1> {
  // expected-error @+1 {{'error' must name one of Python's own exceptions}}
  %ok = aten.assert(%x) {error = "SystemExit", message = ""} : tensor<i1>
  func.return %x : tensor<i1>
}
