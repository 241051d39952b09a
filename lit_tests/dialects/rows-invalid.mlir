// RUN: shardir-opt %s --split-input-file --verify-diagnostics

dist.mesh @m = <dp = 2>
func.func @main(%labels: tensor<4x8xi64>) {
  // expected-error @+1 {{this op belongs in @rows.plan}}
  %needed = rows.nonzero(%labels) {start = 0, zero = -100, negated = false} : tensor<4x8xi1>
  func.return
}

// -----

dist.mesh @m = <dp = 2>
func.func @rows.plan(%labels: tensor<4x8xi64>) {
  // expected-error @+1 {{its attributes are: zero, negated, start}}
  %needed = rows.nonzero(%labels) {zero = -100} : tensor<4x8xi1>
  func.return
}
func.func @main(%labels: tensor<4x8xi64>) {
  func.return
}

// -----

dist.mesh @m = <dp = 2>
// expected-error @+1 {{needs exactly one rows.balance}}
func.func @rows.plan(%labels: tensor<4x8xi64>) {
  func.return
}
func.func @main(%labels: tensor<4x8xi64>) {
  func.return
}

// -----

dist.mesh @m = <dp = 2>
// expected-error @+1 {{the step must take the arguments of @rows.plan, then its results}}
func.func @rows.plan(%needed: tensor<4x8xi1>) -> tensor<4x1xi64> {
  %part, %work = rows.balance(%needed) {parts = 2, costs = [1], pair_costs = [0], other_cost = 0, shared = [false], unit = "example", moves = "freely"} : tensor<4x1xi64>, tensor<4xf64>
  func.return %part : tensor<4x1xi64>
}
func.func @main(%needed: tensor<4x8xi1>) {
  func.return
}
