// RUN: afe-opt %s -p fuse,assign-layouts | filecheck %s

func.func @main(%x: tensor<4x2xf32>) -> tensor<5x7xf32> {
  %y = apu.stage 1 (%a = %x) -> tensor<5x7xf32> {
    %power = graph.exp %a : tensor<4x2xf32>
    %all = graph.concat %power, %a, %power axis 1 : tensor<4x6xf32>
    %padded = graph.pad %all before [1, 1] after [0, 0] fill 0.0 : tensor<5x7xf32>
    graph.yield %padded
  }
  func.return %y : tensor<5x7xf32>
}

// Every part has the rows of the padded whole. The input, and the part that appears twice, are copied.
// CHECK:      %[[POWER:\w+]] = apu.kernel -> tensor<4x2xf32, #loop.layout<[4:7], [2:1]>>
// CHECK-NEXT:   graph.exp
// CHECK:      %[[INPUT:\w+]] = apu.kernel -> tensor<4x2xf32, #loop.layout<[4:7], [2:1]>>
// CHECK-NEXT:   graph.yield %a
// CHECK:      %[[AGAIN:\w+]] = apu.kernel -> tensor<4x2xf32, #loop.layout<[4:7], [2:1]>>
// CHECK-NEXT:   graph.yield %[[POWER]]
// CHECK:      graph.concat %[[POWER]], %[[INPUT]], %[[AGAIN]] axis 1 : tensor<4x6xf32, #loop.layout<[4:7], [6:1]>>
// CHECK-NEXT: graph.pad {{.*}} : tensor<5x7xf32>
