// RUN: shardir-opt %s --split-input-file --verify-diagnostics

dist.mesh @m = <dp = 2>
dist.stack @s {repeats = [["l.0"], ["l.1"]]}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  dist.loop_begin() {stack = @s}
  %y = dist.deal(%x, %x) {stack = @s} : tensor<4xf32>
  dist.loop_end() {stack = @s}
  // expected-error @+1 {{func.return reads a value of each layer; pass it through dist.collect}}
  func.return %y : tensor<4xf32>
}

// -----

dist.mesh @m = <dp = 2>
dist.stack @s {repeats = [["l.0"], ["l.1"]]}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  dist.loop_begin() {stack = @s}
  // expected-error @+1 {{a dist.loop_begin needs its dist.loop_end}}
  func.return %x : tensor<4xf32>
}

// -----

dist.mesh @m = <dp = 2>
dist.stack @s {repeats = [["l.0"], ["l.1"]]}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  dist.loop_begin() {stack = @s}
  // expected-error @+1 {{expected an operand for each of the 2 repeats}}
  %y = dist.deal(%x) {stack = @s} : tensor<4xf32>
  dist.loop_end() {stack = @s}
  func.return %x : tensor<4xf32>
}

// -----

dist.mesh @m = <dp = 2>
dist.stack @s {repeats = [["l.0"], ["l.1"]]}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  dist.loop_begin() {stack = @s}
  %y = dist.deal(%x, %x) {stack = @s} : tensor<4xf32>
  // expected-error @+1 {{dist.collect must stand after the loop}}
  %z = dist.collect(%y) {stack = @s, repeats = [1]} : tensor<4xf32>
  dist.loop_end() {stack = @s}
  func.return %x : tensor<4xf32>
}

// -----

dist.mesh @m = <dp = 2>
dist.stack @s {repeats = [["l.0"], ["l.1"]]}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  dist.loop_begin() {stack = @s}
  %y = dist.deal(%x, %x) {stack = @s} : tensor<4xf32>
  dist.loop_end() {stack = @s}
  // expected-error @+1 {{@s has the repeats 0 to 1}}
  %z = dist.collect(%y) {stack = @s, repeats = [2]} : tensor<4xf32>
  func.return %x : tensor<4xf32>
}

// -----

dist.mesh @m = <dp = 2>
dist.stack @s {repeats = [["l.0"], ["l.1"]]}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  dist.loop_begin() {stack = @s}
  // expected-error @+1 {{its loop has no dist.carry_in with this slot}}
  dist.carry_out(%x) {stack = @s, slot = 0}
  dist.loop_end() {stack = @s}
  func.return %x : tensor<4xf32>
}

// -----

dist.mesh @m = <dp = 2>
dist.stack @s {repeats = [["l.0"], ["l.1"]]}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{dist.carry_in must stand in a loop of @s}}
  %y = dist.carry_in(%x) {stack = @s, slot = 0} : tensor<4xf32>
  func.return %x : tensor<4xf32>
}

// -----

dist.mesh @m = <dp = 2>
dist.stack @s {repeats = [["l.0"], ["l.1"]]}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{unknown stack @t}}
  %y = dist.deal(%x) {stack = @t} : tensor<4xf32>
  func.return %x : tensor<4xf32>
}

// -----

// expected-error @+1 {{expected repeats of equally many blocks}}
dist.stack @s {repeats = [["l.0"], ["l.1", "l.2"]]}

// -----

func.func private @layer() attributes {block = ["l.0"]} {
  func.return
}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{@layer names 1 blocks, but the call names 0}}
  func.call @layer() : () -> ()
  func.return %x : tensor<4xf32>
}
