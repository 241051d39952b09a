// RUN: shardir-opt %s --load tests.user_passes --added-passes | filecheck %s
// RUN: shardir-opt %s --load tests.user_passes --auto-parallel | filecheck %s --check-prefix=ALL
// RUN: shardir-opt %s --load tests.user_passes --add-passes 'lowered:scale{by=7}' --auto-parallel='passes=sharded:cse' | filecheck %s --check-prefix=MORE
// RUN: not shardir-opt %s --auto-parallel 2>&1 | filecheck %s --check-prefix=UNKNOWN
// RUN: not shardir-opt %s --load tests.user_passes --added-passes=point=lowered 2>&1 | filecheck %s --check-prefix=PAST
// RUN: not shardir-opt %s --load tests.user_passes -p propagate,insert-reshards,lower-reshard,localize 2>&1 | filecheck %s --check-prefix=PAST

// A pass leaves the list when it has run.
// CHECK:      shardir.passes = #dist.passes<lowered "scale{by=5.0}">
// CHECK:      aten.relu
// CHECK-NEXT: other = 3.0
// CHECK-NEXT: func.return

// Each new product goes right behind the relu, so the last pass's comes first.
// ALL-NOT:  shardir.passes
// ALL:      aten.relu
// ALL-NEXT: other = 5.0} : !dist.tensor<4xf32, @m, [dp]>
// ALL-NEXT: other = 3.0} : !dist.tensor<4xf32, @m, [dp]>

// MORE:      other = 7.0
// MORE-NEXT: other = 5.0
// MORE-NEXT: other = 3.0

// UNKNOWN: error: unknown pass 'scale'
// PAST: error: the pass scale{by=3.0} was added at 'imported' and has not run
builtin.module attributes {shardir.passes = #dist.passes<imported "scale{by=3}", lowered "scale{by=5}">} {
  dist.mesh @m = <dp = 2>
  func.func @main(%x: !dist.tensor<4xf32, @m, [dp]>) -> tensor<4xf32> {
    %y = aten.relu(%x) : tensor<4xf32>
    func.return %y : tensor<4xf32>
  }
}
