// RUN: afe-opt %s --target portable -p fuse,assign-layouts,bufferize --no-locations | filecheck %s

func.func @main(%x: tensor<4x2xf32>) -> tensor<15xf32> {
  %first = apu.stage 1 (%a = %x) -> tensor<4x2xf32> {
    %row = graph.constant [1.0, 2.0] : tensor<2xf32>
    %sum = graph.add %a, %row : tensor<4x2xf32>
    graph.yield %sum
  }
  %second = apu.stage 2 (%b = %first) -> tensor<15xf32> {
    %power = graph.exp %b : tensor<4x2xf32>
    %padded = graph.pad %power before [1, 1] after [0, 0] fill 0.0 : tensor<5x3xf32>
    %flat = graph.reshape %padded : tensor<15xf32>
    graph.yield %flat
  }
  func.return %second : tensor<15xf32>
}

// CHECK:      func.func @reference
// CHECK:        apu.stage 1
// CHECK:      func.func @main
// CHECK-NEXT:   loop.enter %x function entry1
// CHECK-NEXT:   func.return

// Both stages are one call. The pad and the reshape are views of the caller's output.
// CHECK:      func.func @entry1({{.*}}, %[[OUT:\w+]]: memref<15xf32>)
// CHECK-DAG:    %[[BETWEEN:\w+]] = loop.alloc : memref<4x2xf32>
// CHECK-DAG:    loop.weights [1.0, 2.0]
// CHECK-DAG:    %[[WHOLE:\w+]] = loop.view %[[OUT]] offset 0 : memref<5x3xf32>
// CHECK-DAG:    %[[INSIDE:\w+]] = loop.view %[[OUT]] offset 16 : memref<4x2xf32, #loop.layout<[4:3], [2:1]>>
// CHECK:        loop.write %[[BETWEEN]], {{.*}} stage 1
// CHECK:        loop.write %[[INSIDE]], {{.*}} stage 2
// CHECK-NEXT:   loop.border %[[WHOLE]] before [1, 1] after [0, 0] fill 0.0
// CHECK-NEXT:   func.return
