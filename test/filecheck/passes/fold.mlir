// RUN: afe-opt %s -p fold --split-input-file | filecheck %s

// A scale and a shift disappear into the weights and the bias.
func.func @main(%x: tensor<5x1xf32>) -> tensor<5x2xf32> {
  %w = graph.constant [1.0, 2.0] : tensor<1x2xf32>
  %bias = graph.constant [10.0, 20.0] : tensor<2xf32>
  %scale = graph.constant [3.0, 4.0] : tensor<2xf32>
  %shift = graph.constant [0.5, 0.25] : tensor<2xf32>
  %product = graph.matmul %x, %w : tensor<5x2xf32> loc("dense")
  %biased = graph.add %product, %bias : tensor<5x2xf32> loc("dense")
  %scaled = graph.mul %scale, %biased : tensor<5x2xf32> loc("norm")
  %y = graph.add %scaled, %shift : tensor<5x2xf32> loc("norm")
  func.return %y : tensor<5x2xf32>
}

// CHECK:       @main
// CHECK-NEXT:  %[[W:\w+]] = graph.constant [3.0, 8.0]
// CHECK-NEXT:  %[[PRODUCT:\w+]] = graph.matmul %x, %[[W]] : tensor<5x2xf32> loc(fused["dense", "norm"])
// CHECK-NEXT:  %[[BIAS:\w+]] = graph.constant [30.5, 80.25]
// CHECK-NEXT:  graph.add %[[PRODUCT]], %[[BIAS]]
// CHECK-NEXT:  func.return

// -----

// Not if something else reads the product.
func.func @main(%x: tensor<5x1xf32>) -> (tensor<5x2xf32>, tensor<5x2xf32>) {
  %w = graph.constant [1.0, 2.0] : tensor<1x2xf32>
  %product = graph.matmul %x, %w : tensor<5x2xf32>
  %y = graph.mul %product, %w : tensor<5x2xf32>
  func.return %y, %product : tensor<5x2xf32>, tensor<5x2xf32>
}

// CHECK:       @main
// CHECK:       %y = graph.mul %product, %w

// -----

// Integer division truncates, as at run time.
func.func @main() -> tensor<2xi32> {
  %a = graph.constant [7, -7] : tensor<2xi32>
  %b = graph.constant 2 : tensor<i32>
  %y = graph.div %a, %b : tensor<2xi32>
  func.return %y : tensor<2xi32>
}

// CHECK:       @main
// CHECK-NEXT:  graph.constant [3, -3]
// CHECK-NEXT:  func.return

// -----

// Views that cancel and idle arithmetic go.
func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %two = graph.constant 2.0 : tensor<f32>
  %one = graph.constant 1.0 : tensor<f32>
  %there = graph.transpose %x axes [1, 0] : tensor<3x2xf32>
  %back = graph.transpose %there axes [1, 0] : tensor<2x3xf32>
  %same = graph.mul %back, %one : tensor<2x3xf32>
  %y = graph.pow %same, %two : tensor<2x3xf32>
  func.return %y : tensor<2x3xf32>
}

// CHECK:       @main
// CHECK-NEXT:  graph.mul %x, %x
// CHECK-NEXT:  func.return

// -----

// A pad joins its convolution's own.
func.func @main(%x: tensor<1x5x2xf32>, %w: tensor<3x2x4xf32>) -> tensor<1x7x4xf32> {
  %padded = graph.pad %x before [0, 1, 0] after [0, 2, 0] fill 0.0 : tensor<1x8x2xf32>
  %y = graph.conv %padded, %w strides [1] dilations [1] before [1] after [0] groups 1 fill 0.0 : tensor<1x7x4xf32>
  func.return %y : tensor<1x7x4xf32>
}

// CHECK:       @main
// CHECK-NEXT:  graph.conv %x, %w {{.*}} before [2] after [2]
