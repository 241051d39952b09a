// RUN: shardir-opt %s --split-input-file --verify-diagnostics

dist.mesh @m = <dp = 2>
!rows = !dist.tensor<8xf32, @m, [dp]>
!tile = !dist.tensor<4xf32, @m, [dp]>
func.func @main(%x: !rows) {
  // expected-error @+1 {{where a tile is}}
  %y = dist.tiles(%x) {body = @tile0, count = 2, rows = 4, tile = 1, cut = [[0, 2]], joined = [[0, 2]]} : !rows
  func.return
}
func.func private @tile0(%x: !tile) -> !tile {
  func.return %x : !tile
}

// -----

dist.mesh @m = <dp = 2>
!rows = !dist.tensor<8xf32, @m, [dp]>
!tile = !dist.tensor<4xf32, @m, [dp]>
func.func @main(%x: !rows) {
  // expected-error @+1 {{2 tiles of 2 leave none of the 4 rows for the last}}
  %y = dist.tiles(%x) {body = @tile0, count = 3, rows = 4, tile = 2, cut = [[0, 2]], joined = [[0, 2]]} : !rows
  func.return
}
func.func private @tile0(%x: !tile) -> !tile {
  func.return %x : !tile
}

// -----

dist.mesh @m = <dp = 2>
!rows = !dist.tensor<8xf32, @m, [dp]>
!tile = !dist.tensor<4xf32, @m, [dp]>
func.func @main(%x: !rows) {
  // expected-error @+1 {{must split the rows over the same axes}}
  %y = dist.tiles(%x) {body = @tile0, count = 2, rows = 4, tile = 2, cut = [[0, 1]], joined = [[0, 2]]} : !rows
  func.return
}
func.func private @tile0(%x: !tile) -> !tile {
  func.return %x : !tile
}

// -----

dist.mesh @m = <dp = 2>
!rows = !dist.tensor<8xf32, @m, [dp]>
!tile = !dist.tensor<4xf32, @m, [dp]>
func.func @main(%x: !rows) {
  // expected-error @+1 {{must match the operands and results}}
  %y = dist.tiles(%x) {body = @tile0, count = 2, rows = 4, tile = 2, cut = [], joined = [[0, 2]]} : !rows
  func.return
}
func.func private @tile0(%x: !tile) -> !tile {
  func.return %x : !tile
}

// -----

dist.mesh @m = <dp = 2>
!rows = !dist.tensor<8xf32, @m, [dp]>
!tile = !dist.tensor<4xf32, @m, [dp]>
func.func @main(%x: !rows) {
  // expected-error @+1 {{a 'count' from 2 to 4096}}
  %y = dist.tiles(%x) {body = @tile0, count = 99999, rows = 4, tile = 2, cut = [[0, 2]], joined = [[0, 2]]} : !rows
  func.return
}
func.func private @tile0(%x: !tile) -> !tile {
  func.return %x : !tile
}

// -----

dist.mesh @m = <dp = 2>
!rows = !dist.tensor<8xf32, @m, [dp]>
!tile = !dist.tensor<4xf32, @m, [dp]>
func.func @main(%x: !rows) {
  // expected-error @+1 {{must be a private function}}
  %y = dist.tiles(%x) {body = @tile0, count = 2, rows = 4, tile = 2, cut = [[0, 2]], joined = [[0, 2]]} : !rows
  func.return
}
func.func @tile0(%x: !tile) -> !tile {
  func.return %x : !tile
}
