// RUN: not shardir-opt %s --load tests.user_passes --propagate --crash --print-ir-after-failure --reproducer %t.mlir 2>&1 | filecheck %s
// RUN: filecheck %s --check-prefix=FILE < %t.mlir
// RUN: not shardir-opt %s --load tests.user_passes --add-passes lowered:drop-reductions --auto-parallel 2>&1 | filecheck %s --check-prefix=BROKEN
// RUN: not shardir-opt %s --load tests.user_passes --add-passes lowered:crash --auto-parallel=plan=auto 2>&1 | filecheck %s --check-prefix=TRIAL

// CHECK:      IR Dump After crash Failed
// CHECK-NOT:  aten.tanh
// CHECK:      func.return %<undefined>
// CHECK:      error: the pass crash failed: KeyError('no such key')
// CHECK-NEXT: Traceback (most recent call last):
// CHECK-NEXT:   user_passes.py", line {{[0-9]+}}, in apply
// CHECK:      KeyError: 'no such key'
// CHECK-NEXT: note: a reproducer is in {{.*}}.mlir

// FILE: shardir-opt --load {{.*}}user_passes.py -p crash {{.*}}.mlir
// FILE: aten.tanh({{.*}}) : !dist.tensor

// BROKEN: failing-pass.mlir:{{[0-9]+}}:3: error: aten.relu cannot take {{.*}} (after the pass drop-reductions)

// TRIAL: error: the pass crash failed, on a candidate of the pass plan: KeyError
dist.mesh @m = <tp = 2>

func.func @main(%x: !dist.tensor<4x8xf32, @m, [_, tp]>, %w: tensor<8x4xf32>) -> tensor<4x4xf32> {
  %0 = aten.mm(%x, %w) : tensor<4x4xf32>
  %1 = aten.relu(%0) : tensor<4x4xf32>
  %2 = aten.tanh(%1) : tensor<4x4xf32>
  func.return %2 : tensor<4x4xf32>
}
