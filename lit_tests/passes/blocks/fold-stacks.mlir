// RUN: shardir-opt %s --fold-stacks | filecheck %s

// Of five like layers, the first and the last stay, and one stands for the other three.
// CHECK:      dist.state @l.1.b
// CHECK-NEXT: dist.state @l.4.a
// CHECK:      dist.stack @stack0 {repeats = {{.+}}"l.1"], ["l.2"], ["l.3"]]}
// CHECK-NOT:  func.call
// CHECK:      dist.loop_begin() {stack = @stack0, sites = [1, 1]
// CHECK-NEXT: %[[IN:.+]] = dist.carry_in(%{{.+}}) {stack = @stack0, slot = 0
// CHECK-NEXT: dist.load @l.1.a
// CHECK:      aten.mm(%[[IN]]
// CHECK:      aten.rand() {site = 1
// CHECK-NEXT: %[[OUT:.+]] = aten.mul
// CHECK-NEXT: dist.carry_out(%[[OUT]])
// CHECK-NEXT: dist.loop_end()
// CHECK-NEXT: dist.collect(%[[OUT]]) {stack = @stack0, repeats = [2]
// CHECK-NEXT: dist.load @l.4.a
// CHECK:      aten.rand() {site = 4
dist.mesh @m = <dp = 2>
dist.state @l.0.a parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.0.b parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.1.a parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.1.b parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.2.a parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.2.b parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.3.a parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.3.b parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.4.a parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.4.b parameter : tensor<4x4xf32> {pinned = true}

func.func private @layer(%x: tensor<4x4xf32>) -> tensor<4x4xf32> attributes {block = ["l.0"], site = 0} {
  %a = dist.load @l.0.a
  %b = dist.load @l.0.b
  %h = aten.mm(%x, %a) : tensor<4x4xf32>
  %y = aten.mm(%h, %b) : tensor<4x4xf32>
  %noise = aten.rand() {site = 0} : tensor<4x4xf32>
  %z = aten.mul(%y, %noise) : tensor<4x4xf32>
  func.return %z : tensor<4x4xf32>
}

func.func @step(%x0: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %x1 = func.call @layer(%x0) {block = ["l.0"], site = 0, origin = #dist.origin<forward "l.0">} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %x2 = func.call @layer(%x1) {block = ["l.1"], site = 1, origin = #dist.origin<forward "l.1">} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %x3 = func.call @layer(%x2) {block = ["l.2"], site = 2, origin = #dist.origin<forward "l.2">} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %x4 = func.call @layer(%x3) {block = ["l.3"], site = 3, origin = #dist.origin<forward "l.3">} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %x5 = func.call @layer(%x4) {block = ["l.4"], site = 4, origin = #dist.origin<forward "l.4">} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  func.return %x5 : tensor<4x4xf32>
}
