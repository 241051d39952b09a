// RUN: shardir-opt %s --mesh pp=2 --propagate --stages | filecheck %s --check-prefix=BALANCED
// RUN: shardir-opt %s --mesh pp=2 --auto-parallel='schedule=interleaved stages=b,c,d microbatches=2' | filecheck %s --check-prefix=INTERLEAVED
// RUN: not shardir-opt %s --mesh pp=2 --propagate --stages=stages=b,c 2>&1 | filecheck %s --check-prefix=COUNT
// RUN: not shardir-opt %s --mesh pp=3 --propagate --stages=stages=c,b 2>&1 | filecheck %s --check-prefix=ORDER
// RUN: not shardir-opt %s --mesh pp=5 --propagate --stages 2>&1 | filecheck %s --check-prefix=FEW
// RUN: not shardir-opt %s --mesh dp=2 --propagate --stages=stages=b 2>&1 | filecheck %s --check-prefix=AXIS

// The first product costs more than the other three together.
// BALANCED:      @a parameter {{.*}} @m[pp = 0]
// BALANCED-NEXT: @b parameter {{.*}} @m[pp = 1]

// INTERLEAVED:      @a parameter {{.*}} @m[pp = 0]
// INTERLEAVED-NEXT: @b parameter {{.*}} @m[pp = 1]
// INTERLEAVED-NEXT: @c parameter {{.*}} @m[pp = 0]
// INTERLEAVED-NEXT: @d parameter {{.*}} @m[pp = 1]
// INTERLEAVED:      calls = "0F0 0F1 1F0 1F1 2F0 2F1 3F0 3F1"

// COUNT: stages names 2 modules, which makes 3 stages, but pp = 2
// ORDER: the stages are out of order: 'b' does not begin after 'c'
// FEW: the model cannot fill 5 stages: it has 4 parts with parameters
// AXIS: stages needs a 'pp' axis of at least 2

dist.state @a parameter : tensor<65536x256xf32>
dist.state @b parameter : tensor<256x256xf32>
dist.state @c parameter : tensor<256x256xf32>
dist.state @d parameter : tensor<256x256xf32>
func.func @startup() {
  %a = dist.given @a
  dist.persist %a as @a
  %zeros = aten.full() {fill_value = 0} : tensor<256x256xf32>
  dist.persist %zeros as @b
  dist.persist %zeros as @c
  dist.persist %zeros as @d
  func.return
}
func.func @step(%x: tensor<4096x65536xf32>) -> tensor<4096x256xf32> {
  %a = dist.load @a
  %b = dist.load @b
  %c = dist.load @c
  %d = dist.load @d
  %1 = aten.mm(%x, %a) {origin = #dist.origin<forward "a">} : tensor<4096x256xf32>
  %2 = aten.mm(%1, %b) {origin = #dist.origin<forward "b">} : tensor<4096x256xf32>
  %3 = aten.mm(%2, %c) {origin = #dist.origin<forward "c">} : tensor<4096x256xf32>
  %4 = aten.mm(%3, %d) {origin = #dist.origin<forward "d">} : tensor<4096x256xf32>
  func.return %4 : tensor<4096x256xf32>
}
