// RUN: afe-opt %s -p channels-last --split-input-file | filecheck %s

// A transpose sinks through each op until it meets its inverse.
func.func @main(%x: tensor<1x5x2xf32>) -> tensor<1x1x4xf32> {
  %bias = graph.constant [1.0, 2.0] : tensor<2x1xf32>
  %first = graph.transpose %x axes [0, 2, 1] : tensor<1x2x5xf32>
  %sum = graph.add %first, %bias : tensor<1x2x5xf32>
  %both = graph.concat %sum, %first axis 1 : tensor<1x4x5xf32>
  %top = graph.reduce %both axes [2] by max : tensor<1x4x1xf32>
  %last = graph.transpose %top axes [0, 2, 1] : tensor<1x1x4xf32>
  func.return %last : tensor<1x1x4xf32>
}

// CHECK:       @main
// CHECK-NEXT:  %[[BIAS:\w+]] = graph.constant [1.0, 2.0] : tensor<1x1x2xf32>
// CHECK-NEXT:  %[[SUM:\w+]] = graph.add %x, %[[BIAS]]
// CHECK-NEXT:  %[[BOTH:\w+]] = graph.concat %[[SUM]], %x axis 2
// CHECK-NEXT:  %[[TOP:\w+]] = graph.reduce %[[BOTH]] axes [1] by max
// CHECK-NEXT:  func.return %[[TOP]]

// -----

// It stops where another operand would need a new one.
func.func @main(%x: tensor<5x2xf32>, %z: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %turned = graph.transpose %x axes [1, 0] : tensor<2x5xf32>
  %y = graph.add %turned, %z : tensor<2x5xf32>
  func.return %y : tensor<2x5xf32>
}

// CHECK:       @main
// CHECK:       %y = graph.add %turned, %z

// -----

// An input gets a new one if that spares one between convolutions.
func.func @main(%x: tensor<1x5x2xf32>, %z: tensor<1x2x5xf32>) -> tensor<1x5x2xf32> {
  %w = graph.constant [1.0, 2.0, 3.0, 4.0] : tensor<1x2x2xf32>
  %conv = graph.conv %x, %w strides [1] dilations [1] before [0] after [0] groups 1 fill 0.0 : tensor<1x5x2xf32>
  %first = graph.transpose %conv axes [0, 2, 1] : tensor<1x2x5xf32>
  %sum = graph.add %first, %z : tensor<1x2x5xf32>
  %last = graph.transpose %sum axes [0, 2, 1] : tensor<1x5x2xf32>
  %y = graph.conv %last, %w strides [1] dilations [1] before [0] after [0] groups 1 fill 0.0 : tensor<1x5x2xf32>
  func.return %y : tensor<1x5x2xf32>
}

// CHECK:       @main
// CHECK:       %conv = graph.conv %x
// CHECK-NEXT:  %[[Z:\w+]] = graph.transpose %z axes [0, 2, 1]
// CHECK-NEXT:  %[[SUM:\w+]] = graph.add %conv, %[[Z]]
// CHECK-NEXT:  %y = graph.conv %[[SUM]]

// -----

// It passes a reshape that merges neighbouring axes.
func.func @main(%x: tensor<3x4x2xf32>) -> tensor<12x2xf32> {
  %first = graph.transpose %x axes [2, 0, 1] : tensor<2x3x4xf32>
  %flat = graph.reshape %first : tensor<2x12xf32>
  %last = graph.transpose %flat axes [1, 0] : tensor<12x2xf32>
  func.return %last : tensor<12x2xf32>
}

// CHECK:       @main
// CHECK-NEXT:  graph.reshape %x : tensor<12x2xf32>
// CHECK-NEXT:  func.return
