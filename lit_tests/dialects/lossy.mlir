// RUN: shardir-opt %s --split-input-file --verify-diagnostics --auto-parallel | filecheck %s

dist.mesh @m = <tp = 2>

// A lossy cast is made before the reduction, although no layout asks for that.
// CHECK-LABEL: @main
// CHECK-NEXT:    aten.mm
// CHECK-NEXT:    aten.to({{.*}}) {lossy = true} : !dist.tensor<4x4xbf16, @m, [_, _], partial<sum: tp>>
// CHECK-NEXT:    dist.all_reduce {{.*}} : !dist.tensor<4x4xbf16, @m, [_, _]>
func.func @main(%x: !dist.tensor<4x8xf32, @m, [_, tp]>, %w: !dist.tensor<8x4xf32, @m, [tp, _]>) -> !dist.tensor<4x4xbf16, @m, [_, _]> {
  %0 = aten.mm(%x, %w) : tensor<4x4xf32>
  %1 = aten.to(%0) {lossy = true} : tensor<4x4xbf16>
  %2 = dist.reshard %1 : !dist.tensor<4x4xbf16, @m, [_, _]>
  func.return %2 : !dist.tensor<4x4xbf16, @m, [_, _]>
}

// -----

dist.mesh @m = <tp = 2>
!terms = !dist.tensor<512x512xf32, @m, [_, _], partial<sum: tp>>
!narrow_terms = !dist.tensor<512x512xbf16, @m, [_, _], partial<sum: tp>>
!narrow = !dist.tensor<512x512xbf16, @m, [_, _]>
!whole = !dist.tensor<512x512xf32, @m, [_, _]>

// The cast back waits with its user, so the reduction is still hidden.
// CHECK-LABEL: @main
// CHECK-NEXT:    aten.to(%x) {lossy = true}
// CHECK-NEXT:    dist.all_reduce {{.*}} {async = true}
// CHECK-NEXT:    aten.mm
// CHECK-NEXT:    dist.wait
// CHECK-NEXT:    aten.to
func.func @main(%x: !terms, %y: !whole) -> (!whole, !whole) {
  %0 = aten.to(%x) {lossy = true} : !narrow_terms
  %1 = dist.all_reduce %0 over tp : !narrow
  %2 = aten.to(%1) : !whole
  %3 = aten.mm(%y, %y) : !whole
  func.return %2, %3 : !whole, !whole
}

// -----

dist.mesh @m = <tp = 2>

func.func @main(%x: !dist.tensor<4xf32, @m, [_], partial<sum: tp>>) -> !dist.tensor<4xbf16, @m, [_]> {
  // expected-error @+1 {{if each term is meant to be rounded, give the cast {lossy = true}}}
  %0 = aten.to(%x) : !dist.tensor<4xbf16, @m, [_], partial<sum: tp>>
  %1 = dist.all_reduce %0 over tp : !dist.tensor<4xbf16, @m, [_]>
  func.return %1 : !dist.tensor<4xbf16, @m, [_]>
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{only an aten.to between floating-point types can be lossy}}
  %0 = aten.relu(%x) {lossy = true} : tensor<4xf32>
  func.return
}

// -----

func.func @main(%x: tensor<4xf32>) {
  // expected-error @+1 {{only an aten.to between floating-point types can be lossy}}
  %0 = aten.to(%x) {lossy = true} : tensor<4xi32>
  func.return
}
