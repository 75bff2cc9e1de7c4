// RUN: afe-opt %s --target avx2 -p fuse,fuse-tiles --split-input-file | filecheck %s

// 64 MB pass between two cheap products: any estimate favours keeping them in cache.
func.func @main(%x: tensor<65536x8xf32>, %v: tensor<8x256xf32>, %w: tensor<256x8xf32>) -> tensor<65536x8xf32> {
  %y = apu.stage 1 (%a = %x, %up = %v, %down = %w) -> tensor<65536x8xf32> {
    %wide = graph.matmul %a, %up : tensor<65536x256xf32> loc("up")
    %narrow = graph.matmul %wide, %down : tensor<65536x8xf32> loc("down")
    graph.yield %narrow
  }
  func.return %y : tensor<65536x8xf32>
}

// CHECK:      apu.kernel -> tensor<65536x8xf32>
// CHECK-NEXT:   %[[WIDE:\w+]] = apu.kernel -> tensor<65536x256xf32>
// CHECK:        graph.matmul %[[WIDE]], %down
// CHECK:      } loc(fused["up", "down"])

// -----

// A result that leaves the stage must be stored whole.
func.func @main(%x: tensor<65536x8xf32>, %v: tensor<8x256xf32>, %w: tensor<256x8xf32>) {
  %y, %z = apu.stage 1 (%a = %x, %up = %v, %down = %w) -> tensor<65536x8xf32>, tensor<65536x256xf32> {
    %wide = graph.matmul %a, %up : tensor<65536x256xf32>
    %narrow = graph.matmul %wide, %down : tensor<65536x8xf32>
    graph.yield %narrow, %wide
  }
  func.return
}

// CHECK:      apu.stage 1
// CHECK-NEXT: apu.kernel -> tensor<65536x256xf32>
// CHECK:      apu.kernel -> tensor<65536x8xf32>
