// RUN: shardir-opt %s --split-input-file -p propagate,dispatch-tokens,insert-reshards,verify-sharding | filecheck %s

// The rows stay sorted from the first product to the second, and no weight moves.
dist.mesh @m = <dp = 2, ep = 2>
func.func @main(%x: !dist.tensor<64x8xf32, @m, [dp*ep, _]>, %ids: !dist.tensor<64xi64, @m, [dp*ep]>,
                %up: !dist.tensor<4x8x6xf32, @m, [ep, _, _]>, %down: !dist.tensor<4x6x8xf32, @m, [ep, _, _]>)
    -> tensor<64x8xf32> {
  %h = aten.expert_mm(%x, %up, %ids) : tensor<64x6xf32>
  %a = aten.silu(%h) : tensor<64x6xf32>
  %y = aten.expert_mm(%a, %down, %ids) : tensor<64x8xf32>
  %out = aten.tanh(%y) : tensor<64x8xf32>
  func.return %out : tensor<64x8xf32>
}
// CHECK:      func.func @main
// CHECK-NEXT:   %[[ROUTE:.*]], %[[OWN:.*]] = dist.route(%ids) {experts = 4} : !dist.tensor<64xi64, @m, [dp*ep]>, !dist.tensor<64xi64, @m, [(4:ep, 16:dp)]>
// CHECK-NEXT:   %[[X:.*]] = dist.dispatch(%x, %[[ROUTE]]) {experts = 4} : !dist.tensor<64x8xf32, @m, [(4:ep, 16:dp), _]>
// CHECK-NEXT:   %h = aten.expert_mm(%[[X]], %up, %[[OWN]]) {sorted = true, ragged = true}
// CHECK-NEXT:   %a = aten.silu(%h) {ragged = true}
// CHECK-NEXT:   %y = aten.expert_mm(%a, %down, %[[OWN]]) {sorted = true, ragged = true}
// CHECK-NEXT:   %[[Y:.*]] = dist.combine(%y, %[[ROUTE]]) {experts = 4} : !dist.tensor<64x8xf32, @m, [dp*ep, _]>
// CHECK-NEXT:   %out = aten.tanh(%[[Y]]) :

// -----

// A gradient is made where its experts are, so only `dp` is left to reduce. 3 experts need not divide.
dist.mesh @m = <dp = 2, ep = 2>
func.func @main(%x: !dist.tensor<64x8xf32, @m, [dp*ep, _]>, %dy: !dist.tensor<64x6xf32, @m, [dp*ep, _]>,
                %ids: !dist.tensor<64xi64, @m, [dp*ep]>, %w: !dist.tensor<3x8x6xf32, @m, [ep, _, _]>)
    -> !dist.tensor<3x8x6xf32, @m, [ep, _, _]> {
  %y = aten.expert_mm(%x, %w, %ids) : tensor<64x6xf32>
  %error = aten.sub(%y, %dy) : tensor<64x6xf32>
  %dw = aten.expert_outer(%x, %error, %ids) : tensor<3x8x6xf32>
  %g = dist.reshard %dw : !dist.tensor<3x8x6xf32, @m, [ep, _, _]>
  func.return %g : !dist.tensor<3x8x6xf32, @m, [ep, _, _]>
}
// CHECK:      func.func @main
// CHECK:        %[[X:.*]] = dist.dispatch(%x,
// CHECK:        %[[DY:.*]] = dist.dispatch(%dy,
// CHECK-NEXT:   %error = aten.sub(%y, %[[DY]]) {ragged = true} : !dist.tensor<66x6xf32, @m, [(3:ep, 22:dp), _]>
// CHECK-NEXT:   %dw = aten.expert_outer(%[[X]], %error, {{.*}} : !dist.tensor<3x8x6xf32, @m, [ep, _, _], partial<sum: dp>>
// CHECK-NOT:    dist.combine

// -----

// With tensor parallelism inside the experts, the partial sum is reduced once the rows are back in order.
dist.mesh @m = <ep = 2, tp = 2>
func.func @main(%x: !dist.tensor<64x8xf32, @m, [ep, tp]>, %ids: !dist.tensor<64xi64, @m, [ep]>,
                %w: !dist.tensor<4x8x6xf32, @m, [ep, tp, _]>) -> tensor<64x6xf32> {
  %y = aten.expert_mm(%x, %w, %ids) : tensor<64x6xf32>
  %out = aten.tanh(%y) : tensor<64x6xf32>
  func.return %out : tensor<64x6xf32>
}
// CHECK:      func.func @main
// CHECK:        %[[Y:.*]] = dist.combine(%y, {{.*}} : !dist.tensor<64x6xf32, @m, [ep, _], partial<sum: tp>>
// CHECK-NEXT:   dist.reshard %[[Y]]
