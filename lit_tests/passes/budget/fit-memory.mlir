// RUN: shardir-opt %s --propagate --insert-reshards --fit-memory=memory_limit=1GB | filecheck %s --check-prefix=ROOMY
// RUN: shardir-opt %s --propagate --insert-reshards --fit-memory=memory_limit=480MB | filecheck %s --check-prefix=CHEAP
// RUN: shardir-opt %s --propagate --insert-reshards --fit-memory=memory_limit=1 | filecheck %s --check-prefix=LEAST
// RUN: sed -e '/^dist.mesh/i builtin.module attributes {shardir.offload = []} {' -e '$a }' %s > %t
// RUN: shardir-opt %t --propagate --insert-reshards --fit-memory=memory_limit=1 | filecheck %s --check-prefix=STAYS

// A program that fits stays as it is.
// ROOMY-NOT:     shardir.savings
// ROOMY-COUNT-2: aten.sin
// ROOMY-NOT:     aten.sin

// A pointwise op is repeated before a product is.
// CHEAP:     recomputed = {sin = 1}, {{.*}}tiles = {}
// CHEAP:     aten.sin(%a) {origin = #dist.origin<backward>}

// If nothing fits, all that helps is done. Copying %a takes less time than its product.
// LEAST:     recomputed = {sin = 2}
// LEAST:     dist.offload(%a)

// STAYS:     recomputed = {sin = 2, mm = {{[0-9]}}}
// STAYS-NOT: dist.offload

!t = tensor<4096x4096xf32>
dist.mesh @m = <dp = 1>
func.func @main(%x: !t, %w: !t) -> !t {
  %a = aten.mm(%x, %w) : !t
  %b = aten.sin(%a) : !t
  %c = aten.mm(%b, %w) : !t
  %d = aten.sin(%c) : !t
  %e = aten.mm(%d, %w) : !t
  %g = aten.mm(%e, %w) {origin = #dist.origin<backward>} : !t
  %h = aten.mul(%g, %d) {origin = #dist.origin<backward>} : !t
  %i = aten.mul(%h, %c) {origin = #dist.origin<backward>} : !t
  %j = aten.mul(%i, %b) {origin = #dist.origin<backward>} : !t
  %k = aten.mul(%j, %a) {origin = #dist.origin<backward>} : !t
  func.return %k : !t
}
