// RUN: afe-opt %s --print-op-generic | afe-opt | filecheck %s

func.func @kernels(%x: tensor<8x4xf32>, %w: tensor<4x32xf32>) {
  %y = apu.stage 1 (%a = %x, %b = %w) -> tensor<8x32xf32> {
    %outer = apu.kernel mapping [d0 by 4 threaded computes(0), d0 expanded, d1 vector] -> tensor<8x32xf32> {
      %inner = apu.kernel mapping [k by 16 prefetches, c holds(I: L1, W: "level 2"), m unrolled, k vector] -> tensor<8x32xf32> {
        %product = graph.matmul %a, %b : tensor<8x32xf32>
        graph.yield %product
      }
      %power = graph.exp %inner : tensor<8x32xf32>
      graph.yield %power
    }
    %copy = apu.kernel -> tensor<8x32xf32, #loop.layout<[8:40], [32:1]>> {
      graph.yield %outer
    }
    graph.yield %outer
  }
  func.return
}

// CHECK:      func.func @kernels(%x: tensor<8x4xf32>, %w: tensor<4x32xf32>) {
// CHECK-NEXT:   %y = apu.stage 1 (%a = %x, %b = %w) -> tensor<8x32xf32> {
// CHECK-NEXT:     %outer = apu.kernel mapping [d0 by 4 threaded computes(0), d0 expanded, d1 vector] -> tensor<8x32xf32> {
// CHECK-NEXT:       %inner = apu.kernel mapping [k by 16 prefetches, c holds(I: L1, W: "level 2"), m unrolled, k vector] -> tensor<8x32xf32> {
// CHECK-NEXT:         %product = graph.matmul %a, %b : tensor<8x32xf32>
// CHECK-NEXT:         graph.yield %product
// CHECK-NEXT:       }
// CHECK-NEXT:       %power = graph.exp %inner : tensor<8x32xf32>
// CHECK-NEXT:       graph.yield %power
// CHECK-NEXT:     }
// CHECK-NEXT:     %copy = apu.kernel -> tensor<8x32xf32, #loop.layout<[8:40], [32:1]>> {
// CHECK-NEXT:       graph.yield %outer
// CHECK-NEXT:     }
// CHECK-NEXT:     graph.yield %outer
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

func.func @dot(%block: index, %bytes: memref<64xi8>) {
  apu.flush_denormals
  %words = apu.load_packed %bytes [%block * 32] : vector<8xi32>
  %sums = apu.dot %words, %words, %words using sdot : vector<8xi32>
  func.return
}

// CHECK:      func.func @dot(%block: index, %bytes: memref<64xi8>) {
// CHECK-NEXT:   apu.flush_denormals
// CHECK-NEXT:   %words = apu.load_packed %bytes [%block * 32] : vector<8xi32>
// CHECK-NEXT:   %sums = apu.dot %words, %words, %words using sdot : vector<8xi32>
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

func.func @entry(%bytes: memref<64xi8>) {
  apu.parallel %bytes kernel dot blocks 2 stage 1
  func.return
}

// CHECK:      func.func @entry(%bytes: memref<64xi8>) {
// CHECK-NEXT:   apu.parallel %bytes kernel dot blocks 2 stage 1
// CHECK-NEXT:   func.return
// CHECK-NEXT: }
