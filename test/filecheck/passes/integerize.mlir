// RUN: afe-opt %s -p integerize --split-input-file --no-locations | filecheck %s

// Padding holds the zero point, uint8 weights become int8, and a clamp narrows the range.
func.func @main(%bytes: tensor<1x4x1xi8>) -> tensor<1x4x1xi8> {
  %scale = graph.constant 0.5 : tensor<f32>
  %zero = graph.constant -100 : tensor<i8>
  %x = graph.dequantize %bytes, %scale, %zero : tensor<1x4x1xf32>
  %steps = graph.constant [255, 0] : tensor<2x1x1xui8>
  %middle = graph.constant 128 : tensor<ui8>
  %w = graph.dequantize %steps, %scale, %middle : tensor<2x1x1xf32>
  %c = graph.conv %x, %w strides [1] dilations [1] before [1] after [0] groups 1 fill 0.0 : tensor<1x4x1xf32>
  %six = graph.constant 6.0 : tensor<f32>
  %m = graph.min %c, %six : tensor<1x4x1xf32>
  %y = graph.quantize %m, %scale, %zero : tensor<1x4x1xi8>
  func.return %y : tensor<1x4x1xi8>
}
// CHECK:      %[[W:.*]] = graph.constant [127, -128] : tensor<2x1x1xi8>
// CHECK-NEXT: %[[SUMS:.*]] = graph.conv %bytes, %[[W]] {{.*}} fill -100 : tensor<1x4x1xi32>
// CHECK-NEXT: graph.constant -100 : tensor<i32>
// CHECK-NEXT: graph.constant 0.5 : tensor<f32>
// CHECK-NEXT: graph.requantize %[[SUMS]], {{.*}} zero -100 low -128 high -88

// -----

// Only the part with another scale is rescaled, and the curved one goes through a table.
func.func @main(%a: tensor<2xui8>, %b: tensor<2xui8>) -> tensor<6xui8> {
  %half = graph.constant 0.5 : tensor<f32>
  %one = graph.constant 1.0 : tensor<f32>
  %zero = graph.constant 7 : tensor<ui8>
  %x = graph.dequantize %a, %half, %zero : tensor<2xf32>
  %y = graph.dequantize %b, %one, %zero : tensor<2xf32>
  %t = graph.tanh %y : tensor<2xf32>
  %joined = graph.concat %x, %y, %t axis 0 : tensor<6xf32>
  %q = graph.quantize %joined, %half, %zero : tensor<6xui8>
  func.return %q : tensor<6xui8>
}
// CHECK:      func.func @main(%a:
// CHECK-NOT:  graph.dequantize
// CHECK:      %[[SCALED:.*]] = graph.requantize %b,
// CHECK:      %[[FOUND:.*]] = graph.lookup %b,
// CHECK-NEXT: graph.concat %a, %[[SCALED]], %[[FOUND]] axis 0 : tensor<6xui8>

// -----

// A scale that varies along the summed axis cannot be taken out of the sum.
func.func @main(%a: tensor<2x2xui8>) -> tensor<2x2xf32> {
  %scales = graph.constant [0.5, 0.25] : tensor<2xf32>
  %zero = graph.constant 0 : tensor<ui8>
  %x = graph.dequantize %a, %scales, %zero : tensor<2x2xf32>
  %y = graph.matmul %x, %x : tensor<2x2xf32>
  func.return %y : tensor<2x2xf32>
}
// CHECK: %y = graph.matmul %x, %x : tensor<2x2xf32>
