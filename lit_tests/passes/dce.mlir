// RUN: shardir-opt %s --dce | filecheck %s

// CHECK:      dist.symbol B
// CHECK-NEXT: dist.mesh @m
// CHECK-NEXT: dist.state @w
dist.symbol B {example = 8}
dist.mesh @m = <dp = 2>
dist.state @w buffer : tensor<4xf32>

// CHECK-LABEL: @startup
// CHECK-NEXT:    %first = aten.randn()
// CHECK-NEXT:    %advances = aten.randn()
// CHECK-NEXT:    dist.persist %first
func.func @startup() {
  %first = aten.randn() : tensor<4xf32>
  %unused = aten.randn() : tensor<4xf32>
  %advances = aten.randn() {replicated = true} : tensor<4xf32>
  dist.persist %first as @w
  func.return
}

// CHECK-LABEL: @step
// CHECK-NEXT:    %next = aten.neg(%x)
// CHECK-NEXT:    dist.store %next
// CHECK-NEXT:    func.return
func.func @step(%x: tensor<4xf32>) {
  %w = dist.load @w
  %unused = aten.exp(%w) : tensor<4xf32>
  %next = aten.neg(%x) : tensor<4xf32>
  dist.store %next to @w
  func.return
}
