// RUN: afe-opt %s -p split-padding | filecheck %s

func.func @main(%x: tensor<1x5x2xf32>, %w: tensor<3x2x4xf32>) -> tensor<1x6x4xf32> {
  %y = apu.stage 1 (%a = %x, %b = %w) -> tensor<1x6x4xf32> {
    %conv = graph.conv %a, %b strides [1] dilations [1] before [1] after [2] groups 1 fill 0.0 : tensor<1x6x4xf32>
    %pool = graph.pool %conv by max sizes [1, 2, 1] strides [1, 1, 1] dilations [1, 1, 1]
      before [0, 1, 0] after [0, 0, 0] : tensor<1x6x4xf32>
    graph.yield %pool
  }
  func.return %y : tensor<1x6x4xf32>
}

// CHECK:      %[[ZEROS:\w+]] = graph.pad %a before [0, 1, 0] after [0, 2, 0] fill 0.0
// CHECK-NEXT: %[[CONV:\w+]] = graph.conv %[[ZEROS]], %b {{.*}} before [0] after [0]
// CHECK-NEXT: %[[LOWEST:\w+]] = graph.pad %[[CONV]] before [0, 1, 0] after [0, 0, 0] fill -inf
// CHECK-NEXT: graph.pool %[[LOWEST]] {{.*}} before [0, 0, 0] after [0, 0, 0]
