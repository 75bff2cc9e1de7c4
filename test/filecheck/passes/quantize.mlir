// RUN: afe-opt %s -p quantize --no-locations | filecheck %s
// RUN: afe-opt %s -p quantize,integerize --no-locations | filecheck %s --check-prefix INTEGER
// RUN: afe-opt %s -p 'quantize{keep_float="sec*"},integerize' --no-locations | filecheck %s --check-prefix KEPT

func.func @main(%input: tensor<1x2xf32>) -> tensor<1x2xf32> {
  %mean = graph.constant 0.0 : tensor<2xf32>
  %x = graph.observed %input, %mean low -32.0 high 95.5 : tensor<1x2xf32>
  %w = graph.constant [127.0, -31.75, -3.0, 1.0] : tensor<2x2xf32>
  %sums = graph.matmul %x, %w : tensor<1x2xf32> loc("first")
  %bias = graph.constant [10.0, 1.0] : tensor<2xf32>
  %biased = graph.add %sums, %bias : tensor<1x2xf32>
  %zero = graph.constant 0.0 : tensor<f32>
  %relu = graph.max %biased, %zero : tensor<1x2xf32>
  %hidden = graph.observed %relu, %mean low 0.0 high 510.0 : tensor<1x2xf32>
  %y = graph.matmul %hidden, %w : tensor<1x2xf32> loc("second")
  func.return %y : tensor<1x2xf32>
}

// CHECK:      %[[SCALE:.*]] = graph.constant 0.5 : tensor<f32>
// CHECK-NEXT: %[[ZERO:.*]] = graph.constant 64 : tensor<ui8>
// CHECK-NEXT: %[[Q:.*]] = graph.quantize %input, %[[SCALE]], %[[ZERO]]
// CHECK-NEXT: %[[X:.*]] = graph.dequantize %[[Q]], %[[SCALE]], %[[ZERO]]
// CHECK:      graph.constant [127, -127, -3, 4] : tensor<2x2xi8>
// CHECK-NEXT: graph.constant [1.0, 0.25] : tensor<2xf32>
// CHECK:      graph.matmul %[[X]],
// CHECK-NEXT: graph.constant [20, 8] : tensor<2xi32>
// CHECK-NOT:  graph.quantize
// CHECK:      %relu = graph.max
// CHECK:      graph.quantize %relu,
// CHECK:      %y = graph.matmul
// CHECK-NOT:  graph.quantize

// The bias takes in the input's zero point: 20 - 64 * (127 - 3), and 8 - 64 * (4 - 127).
// INTEGER:      %[[SUMS:.*]] = graph.matmul {{.*}} : tensor<1x2xi32>
// INTEGER-NEXT: %[[BIAS:.*]] = graph.constant [-7916, 7880] : tensor<2xi32>
// INTEGER-NEXT: %[[BY:.*]] = graph.constant [0.25, 0.0625] : tensor<2xf32>
// INTEGER-NEXT: graph.requantize %[[SUMS]], %[[BIAS]], %[[BY]] zero 0 low 0 high 255 : tensor<1x2xui8>
// INTEGER:      %[[LAST:.*]] = graph.matmul {{.*}} : tensor<1x2xi32>
// INTEGER:      graph.dequantize %[[LAST]],

// KEPT:     graph.matmul {{.*}} : tensor<1x2xi32>
// KEPT-NOT: graph.quantize
// KEPT:     graph.matmul %relu, %w : tensor<1x2xf32>
