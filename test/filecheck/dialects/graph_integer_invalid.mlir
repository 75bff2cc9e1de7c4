// RUN: afe-opt %s --split-input-file --verify-diagnostics | filecheck %s

func.func @main(%x: tensor<2xi32>, %m: tensor<f32>) {
  %y = graph.requantize %x, %m zero 0 low 0 high 255 : tensor<2xui8>
  func.return
}
// CHECK: requantize takes a tensor, a bias and a multiplier for each term

// -----

func.func @main(%x: tensor<2xi32>, %m: tensor<f32>) {
  %y = graph.requantize %x, %x, %m zero 0 low 0 high 255 : tensor<2xi8>
  func.return
}
// CHECK: 0 to 255 is not a range of int8

// -----

func.func @main(%x: tensor<2xi8>, %table: tensor<255xi8>) {
  %y = graph.lookup %x, %table : tensor<2xi8>
  func.return
}
// CHECK: lookup takes an 8-bit tensor and a table of 256 entries

// -----

func.func @main(%x: tensor<2xf32>) {
  %y = graph.observed %x, %x low 0.0 high inf : tensor<2xf32>
  func.return
}
// CHECK: 0.0 to inf is not a finite range
