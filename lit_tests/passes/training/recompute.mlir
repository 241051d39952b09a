// RUN: shardir-opt %s --recompute="modules=layers.*" | filecheck %s
// RUN: not shardir-opt %s --recompute="modules=layer.*" 2>&1 | filecheck %s --check-prefix=NONE

dist.mesh @m = <dp = 2>
func.func @main(%x: tensor<4xf32>, %g: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %a = aten.sin(%x) {origin = #dist.origin<forward "layers.0.act">} : tensor<4xf32>
  %out = aten.sin(%a) {origin = #dist.origin<forward "layers.0">} : tensor<4xf32>
  %mask = aten.bernoulli() {p = 0.5, site = 0, origin = #dist.origin<forward "layers.1">} : tensor<4xf32>
  %exact = aten.bernoulli() {p = 0.5, replicated = true, origin = #dist.origin<forward "layers.1">} : tensor<4xf32>
  %b = aten.mul(%out, %mask) {origin = #dist.origin<forward "layers.1">} : tensor<4xf32>
  %y = aten.mul(%b, %exact) {origin = #dist.origin<forward "layers.1">} : tensor<4xf32>
  %g1 = aten.mul(%g, %exact) {origin = #dist.origin<backward "layers.1">} : tensor<4xf32>
  %g2 = aten.mul(%g1, %b) {origin = #dist.origin<backward "layers.1">} : tensor<4xf32>
  %g3 = aten.mul(%g2, %a) {origin = #dist.origin<backward "layers.0">} : tensor<4xf32>
  func.return %y, %g3 : tensor<4xf32>, tensor<4xf32>
}

// A mask from torch's own generator is kept, and so is %out, which leaves its region.
// CHECK:      %g1 = aten.mul(%g, %exact)
// CHECK-NEXT: [[MASK:%.*]] = aten.bernoulli() {p = 0.5, site = 0, origin = #dist.origin<backward "layers.1">}
// CHECK-NEXT: [[B:%.*]] = aten.mul(%out, [[MASK]])
// CHECK-NEXT: %g2 = aten.mul(%g1, [[B]])
// CHECK-NEXT: [[A:%.*]] = aten.sin(%x) {origin = #dist.origin<backward "layers.0.act">}
// CHECK-NEXT: %g3 = aten.mul(%g2, [[A]])

// NONE: recompute glob 'layer.*' matches no module that the step runs; did you mean 'layers.*'?
