// RUN: shardir-opt %s --split-input-file --verify-diagnostics

// Each aten op is checked against its schema.

func.func @misspelt_attribute(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{unknown attribute 'aproximate'; did you mean 'approximate'?}}
  %0 = aten.gelu(%x) {aproximate = "tanh"} : tensor<8x16xf32>
  func.return
}

// -----

func.func @attribute_of_no_overload(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{unknown attribute 'note'; an attribute of your own needs a dot, as in 'my.note'}}
  %0 = aten.relu(%x) {note = 1} : tensor<8x16xf32>
  func.return
}

// -----

func.func @attribute_of_the_wrong_type(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{'approximate' takes a string, not 1}}
  %0 = aten.gelu(%x) {approximate = 1} : tensor<8x16xf32>
  func.return
}

// -----

func.func @fraction_for_a_dim(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{'dims' takes a list, each entry an integer, not (0.5,)}}
  %0 = aten.flip(%x) {dims = [0.5]} : tensor<8x16xf32>
  func.return
}

// -----

func.func @missing_attribute(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{the attribute 'dim' is missing}}
  %0 = aten.cumsum(%x) : tensor<8x16xf32>
  func.return
}

// -----

func.func @attribute_of_another_overload(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{the attribute 'start' is missing}}
  %0 = aten.arange() {end = 8, step = 2} : tensor<4xi64>
  func.return
}

// -----

func.func @shape_as_attribute(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{the result's type stands for 'size'}}
  %0 = aten.view(%x) {size = [16, 8]} : tensor<128xf32>
  func.return
}

// -----

func.func @extra_operand(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{too many operands: it takes 1, not 2}}
  %0 = aten.relu(%x, %x) : tensor<8x16xf32>
  func.return
}

// -----

func.func @missing_operand(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{the operand 'other' is missing}}
  %0 = aten.maximum(%x) : tensor<8x16xf32>
  func.return
}

// -----

func.func @number_for_a_tensor(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{'other' is a tensor, so it must be an operand}}
  %0 = aten.maximum(%x) {other = 0} : tensor<8x16xf32>
  func.return
}

// -----

func.func @own_op(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{unknown attribute 'sd'; did you mean 'std'?}}
  %0 = aten.normal() {sd = 2.0} : tensor<8x16xf32>
  func.return
}

// -----

func.func @cast_in_a_pointwise_op(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{the result is f32 for these operands, not bf16; cast with aten.to}}
  %0 = aten.relu(%x) : tensor<8x16xbf16>
  func.return
}

// -----

func.func @cast_in_a_view(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{the result is f32 for these operands, not i32}}
  %0 = aten.view(%x) : tensor<128xi32>
  func.return
}

// -----

func.func @comparison(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{the result is i1 for these operands, not f32}}
  %0 = aten.lt(%x) {other = 0} : tensor<8x16xf32>
  func.return
}

// -----

func.func @promotion(%x: tensor<8x16xf32>, %i: tensor<8x16xi64>) {
  // expected-error @+1 {{the result is f32 for these operands, not i64}}
  %0 = aten.add(%i, %x) : tensor<8x16xi64>
  func.return
}

// -----

func.func @true_division_of_integers(%x: tensor<8x16xf32>, %i: tensor<8x16xi64>) {
  // expected-error @+1 {{the result is f32 or f64 or f16 or bf16 for these operands, not i64}}
  %0 = aten.div(%i, %i) : tensor<8x16xi64>
  func.return
}

// -----

func.func @floats_as_index(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{'index' must hold integers or booleans}}
  %0 = aten.gather(%x, %x) {dim = 0} : tensor<8x16xf32>
  func.return
}

// -----

func.func @second_result(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{result 1 is i64 for these operands, not f32}}
  %0, %1 = aten.max(%x) {dim = 1} : tensor<8xf32>, tensor<8xf32>
  func.return
}

// -----

func.func @extra_result(%x: tensor<8x16xf32>) {
  // expected-error @+1 {{too many results: it gives 1, not 2}}
  %0, %1 = aten.relu(%x) : tensor<8x16xf32>, tensor<8x16xf32>
  func.return
}

// -----

func.func @own_attribute_is_kept(%x: tensor<8x16xf32>) {
  %0 = aten.relu(%x) {my.note = 1} : tensor<8x16xf32>
  func.return
}
