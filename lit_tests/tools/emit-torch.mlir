// RUN: shardir-opt %s --auto-parallel --check-each --emit=torch --rank=1 | torch-mlir-opt | filecheck %s

// CHECK:      shardir.groups = {"0" = [0, 1]}{{.*}}shardir.rank = 1
// CHECK-NEXT: func.func @main(%arg0: !torch.vtensor<[4,4],f32>, %arg1: !torch.vtensor<[4,4],f32>)
// CHECK-NEXT:   torch.aten.mm %arg0, %arg1
// CHECK:        torch.operator "torch._c10d_functional.all_reduce"
// CHECK-NEXT:   torch.operator "torch._c10d_functional.wait_tensor"
// CHECK-NEXT:   torch.aten.relu
// CHECK-NEXT:   torch.aten.tanh
dist.mesh @m = <tp = 2>

func.func @main(%x: !dist.tensor<4x8xf32, @m, [_, tp]>, %w: tensor<8x4xf32>) -> tensor<4x4xf32> {
  %0 = aten.mm(%x, %w) : tensor<4x4xf32>
  %1 = aten.relu(%0) : tensor<4x4xf32>
  %2 = aten.tanh(%1) : tensor<4x4xf32>
  func.return %2 : tensor<4x4xf32>
}
