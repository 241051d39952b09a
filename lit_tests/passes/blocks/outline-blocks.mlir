// RUN: shardir-opt %s --outline-blocks | filecheck %s
// RUN: shardir-opt %s --outline-blocks | shardir-opt --inline | filecheck %s --check-prefix=FLAT

// Three like layers share a function, which takes their weights.
// CHECK:      func.func private @l.forward({{.*}} attributes {block = ["l.0"]}
// CHECK-NEXT:   aten.mm
// CHECK:      func.func @step
// CHECK:        dist.load @l.2.b
// CHECK-NEXT:   %x1 = func.call @l.forward(%x0, %a0, %b0) {block = ["l.0"]
// CHECK-NEXT:   %x2 = func.call @l.forward(%x1, %a1, %b1) {block = ["l.1"]
// CHECK-NEXT:   %x3 = func.call @l.forward(%x2, %a2, %b2) {block = ["l.2"]
// CHECK-NEXT:   func.return

// FLAT-NOT: func.call
// FLAT:     aten.tanh({{.*}}forward "l.0"
// FLAT:     aten.tanh({{.*}}forward "l.1"
// FLAT:     aten.tanh({{.*}}forward "l.2"
dist.mesh @m = <dp = 2>
dist.state @l.0.a parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.0.b parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.1.a parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.1.b parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.2.a parameter : tensor<4x4xf32> {pinned = true}
dist.state @l.2.b parameter : tensor<4x4xf32> {pinned = true}

func.func @step(%x0: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %a0 = dist.load @l.0.a {origin = #dist.origin<forward "l.0">}
  %b0 = dist.load @l.0.b {origin = #dist.origin<forward "l.0">}
  %a1 = dist.load @l.1.a {origin = #dist.origin<forward "l.1">}
  %b1 = dist.load @l.1.b {origin = #dist.origin<forward "l.1">}
  %a2 = dist.load @l.2.a {origin = #dist.origin<forward "l.2">}
  %b2 = dist.load @l.2.b {origin = #dist.origin<forward "l.2">}
  %h0 = aten.mm(%x0, %a0) {origin = #dist.origin<forward "l.0">} : tensor<4x4xf32>
  %t0 = aten.tanh(%h0) {origin = #dist.origin<forward "l.0">} : tensor<4x4xf32>
  %y0 = aten.mm(%t0, %b0) {origin = #dist.origin<forward "l.0">} : tensor<4x4xf32>
  %x1 = aten.add(%x0, %y0) {origin = #dist.origin<forward "l.0">} : tensor<4x4xf32>
  %h1 = aten.mm(%x1, %a1) {origin = #dist.origin<forward "l.1">} : tensor<4x4xf32>
  %t1 = aten.tanh(%h1) {origin = #dist.origin<forward "l.1">} : tensor<4x4xf32>
  %y1 = aten.mm(%t1, %b1) {origin = #dist.origin<forward "l.1">} : tensor<4x4xf32>
  %x2 = aten.add(%x1, %y1) {origin = #dist.origin<forward "l.1">} : tensor<4x4xf32>
  %h2 = aten.mm(%x2, %a2) {origin = #dist.origin<forward "l.2">} : tensor<4x4xf32>
  %t2 = aten.tanh(%h2) {origin = #dist.origin<forward "l.2">} : tensor<4x4xf32>
  %y2 = aten.mm(%t2, %b2) {origin = #dist.origin<forward "l.2">} : tensor<4x4xf32>
  %x3 = aten.add(%x2, %y2) {origin = #dist.origin<forward "l.2">} : tensor<4x4xf32>
  func.return %x3 : tensor<4x4xf32>
}
