// RUN: shardir-opt %s --split-input-file --verify-diagnostics --inline | filecheck %s

// CHECK-NOT:   @double
// CHECK-LABEL: @each_call_gets_its_own_copy
// CHECK-NEXT:  %[[A:.*]] = aten.add(%x, %x) : tensor<4x4xf32>
// CHECK-NEXT:  %[[B:.*]] = aten.add(%y, %y) : tensor<4x4xf32>
// CHECK-NEXT:  func.return %[[A]], %[[B]]
dist.mesh @m = <a = 2>
!t = tensor<4x4xf32>
!rows = !dist.tensor<4x4xf32, @m, [a, _]>
!columns = !dist.tensor<4x4xf32, @m, [_, a]>
func.func private @double(%v: !t) -> !t {
  %sum = aten.add(%v, %v) : !t
  func.return %sum : !t
}
func.func @each_call_gets_its_own_copy(%x: !rows, %y: !columns) -> (!t, !t) {
  %0 = func.call @double(%x) : (!rows) -> !t
  %1 = func.call @double(%y) : (!columns) -> !t
  func.return %0, %1 : !t, !t
}

// -----

// CHECK-LABEL: @layouts_in_a_signature_hold
// CHECK-NEXT:  %[[X:.*]] = dist.reshard %x : !dist.tensor<4x4xf32, @m, [a, _]>
// CHECK-NEXT:  %[[Y:.*]] = dist.constrain(%x) {layout = "[?, _]"}
// CHECK-NEXT:  %sum = aten.add(%[[X]], %[[Y]])
// CHECK-NEXT:  dist.reshard %sum : !dist.tensor<4x4xf32, @m, [_, a]>
dist.mesh @m = <a = 2>
!t = tensor<4x4xf32>
!columns = !dist.tensor<4x4xf32, @m, [_, a]>
func.func @typed(%v: !dist.tensor<4x4xf32, @m, [a, _]>, %w: !dist.tensor<4x4xf32, @m, [?, _]>) -> !t {
  %sum = aten.add(%v, %w) : !t
  func.return %sum : !t
}
func.func @layouts_in_a_signature_hold(%x: !t) -> !columns {
  %0 = func.call @typed(%x, %x) : (!t, !t) -> !columns
  func.return %0 : !columns
}

// -----

// CHECK-LABEL: @each_call_draws_anew
// CHECK-NEXT:  aten.rand() {site = 4}
// CHECK-NEXT:  aten.rand() {site = 5}
dist.mesh @m = <a = 2>
func.func @noise() -> tensor<4xf32> {
  %r = aten.rand() {site = 4} : tensor<4xf32>
  func.return %r : tensor<4xf32>
}
func.func @each_call_draws_anew() {
  %0 = func.call @noise() : () -> tensor<4xf32>
  %1 = func.call @noise() : () -> tensor<4xf32>
  func.return
}

// -----

// CHECK-LABEL: @branches_become_choices
// CHECK-SAME:  %q: tensor<i1>
// CHECK-NEXT:  %s = aten.sin(%x)
// CHECK-NEXT:  %[[INNER:.*]] = aten.where(%q, %s, %x)
// CHECK-NEXT:  %e = aten.exp(%x)
// CHECK-NEXT:  %[[OUTER:.*]] = aten.where(%p, %[[INNER]], %e)
// CHECK-NEXT:  func.return %[[OUTER]]
dist.mesh @m = <a = 2>
!t = tensor<4xf32>
func.func @branches_become_choices(%x: !t, %p: !dist.tensor<i1, @m, []>, %q: i1) -> !t {
  %c = tensor.extract %p[] : !dist.tensor<i1, @m, []>
  %y = scf.if %c -> (!t) {
    %inner = scf.if %q -> (!t) {
      %s = aten.sin(%x) : !t
      scf.yield %s : !t
    } else {
      scf.yield %x : !t
    }
    scf.yield %inner : !t
  } else {
    %e = aten.exp(%x) : !t
    scf.yield %e : !t
  }
  func.return %y : !t
}

// -----

dist.mesh @m = <a = 2>
func.func @ping() {
  // expected-error @+1 {{recursion is not supported: @ping -> @pong -> @ping}}
  func.call @pong() : () -> ()
  func.return
}
func.func @pong() {
  func.call @ping() : () -> ()
  func.return
}

// -----

dist.mesh @m = <a = 2>
func.func @f(%x: tensor<4xf32>) {
  func.return
}
func.func @main(%x: tensor<8xf32>) {
  // expected-error @+1 {{@f takes (tensor<4xf32>), but the call has (tensor<8xf32>)}}
  func.call @f(%x) : (tensor<8xf32>) -> ()
  func.return
}

// -----

dist.mesh @m = <a = 2>
func.func @main() {
  // expected-error @+1 {{the program has no function @nowhere}}
  func.call @nowhere() : () -> ()
  func.return
}

// -----

dist.mesh @m = <a = 2>
func.func @main(%p: !dist.tensor<2xi1, @m, [a]>) {
  // expected-error @+1 {{a condition is a tensor<i1>}}
  %c = tensor.extract %p[] : !dist.tensor<2xi1, @m, [a]>
  func.return
}

// -----

dist.mesh @m = <a = 2>
func.func @main(%x: tensor<4xf32>, %c: i1) {
  // expected-error @+1 {{expected two branches}}
  %y = scf.if %c -> (tensor<4xf32>) {
    scf.yield %x : tensor<4xf32>
  }
  func.return
}

// -----

dist.mesh @m = <a = 2>
func.func @main(%x: tensor<4xf32>, %c: i1) {
  %y = scf.if %c -> (tensor<4xf32>) {
    // expected-error @+1 {{aten.rand has an effect, so it cannot stand in a branch}}
    %r = aten.rand() {site = 0, replicated = true} : tensor<4xf32>
    scf.yield %r : tensor<4xf32>
  } else {
    scf.yield %x : tensor<4xf32>
  }
  func.return
}
