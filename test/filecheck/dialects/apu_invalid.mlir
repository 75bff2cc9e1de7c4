// RUN: afe-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: apu.stage: stages are numbered from 1
func.func @main(%x: tensor<4x4xf32>) {
  %y = apu.stage 0 (%a = %x) -> tensor<4x4xf32> { graph.yield %a }
  func.return
}

// -----

// CHECK: apu.stage: what the stage yields must be (tensor<4xf32>)
func.func @main(%x: tensor<4x4xf32>) {
  %y = apu.stage 1 (%a = %x) -> tensor<4xf32> { graph.yield %a }
  func.return
}

// -----

// CHECK: apu.kernel: what the kernel yields must be (tensor<4xf32>)
func.func @main(%x: tensor<4x4xf32>) {
  %y = apu.kernel -> tensor<4xf32> {
    graph.yield %x
  }
  func.return
}

// -----

// CHECK: graph.softmax cannot be in a kernel
func.func @main(%x: tensor<4x4xf32>) {
  %y = apu.kernel -> tensor<4x4xf32> {
    %s = graph.softmax %x axis 0 : tensor<4x4xf32>
    graph.yield %s
  }
  func.return
}

// -----

// CHECK: a kernel can hold only one reduction
func.func @main(%x: tensor<4x4xf32>) {
  %y = apu.kernel -> tensor<4x4xf32> {
    %p = graph.matmul %x, %x : tensor<4x4xf32>
    %q = graph.matmul %p, %x : tensor<4x4xf32>
    graph.yield %q
  }
  func.return
}

// -----

// CHECK: only elementwise ops can follow a reduction
func.func @main(%x: tensor<4x4xf32>) {
  %y = apu.kernel -> tensor<5x4xf32> {
    %p = graph.matmul %x, %x : tensor<4x4xf32>
    %q = graph.pad %p before [1, 0] after [0, 0] fill 0.0 : tensor<5x4xf32>
    graph.yield %q
  }
  func.return
}

// -----

// CHECK: no loop walks dimension c, of size 4
func.func @main(%x: tensor<4x4xf32>) {
  %y = apu.kernel mapping [m, k] -> tensor<4x4xf32> {
    %p = graph.matmul %x, %x : tensor<4x4xf32>
    graph.yield %p
  }
  func.return
}

// -----

// CHECK: loop d0 computes producer 1: there is none
func.func @main(%x: tensor<4x4xf32>) {
  %y = apu.kernel mapping [d0 computes(1), d1] -> tensor<4x4xf32> {
    %e = apu.kernel -> tensor<4x4xf32> { graph.yield %x }
    graph.yield %e
  }
  func.return
}

// -----

// CHECK: loop c cannot compute a producer: it is not outside the reduction
func.func @main(%x: tensor<4x4xf32>) {
  %y = apu.kernel mapping [m, c computes(0), k] -> tensor<4x4xf32> {
    %e = apu.kernel -> tensor<4x4xf32> { graph.yield %x }
    %p = graph.matmul %e, %x : tensor<4x4xf32>
    graph.yield %p
  }
  func.return
}

// -----

// CHECK: a producer is computed further in than another that reads it
func.func @main(%x: tensor<4x4xf32>) {
  %y = apu.kernel mapping [d0 computes(1), d1 computes(0)] -> tensor<4x4xf32> {
    %e = apu.kernel -> tensor<4x4xf32> { graph.yield %x }
    %f = apu.kernel -> tensor<4x4xf32> { graph.yield %e }
    graph.yield %f
  }
  func.return
}

// -----

// CHECK: the layout does not cover (4, 4)
func.func @main(%x: tensor<4x4xf32>) {
  %y = apu.kernel -> tensor<4x4xf32, #loop.layout<[2:4], [4:1]>> {
    graph.yield %x
  }
  func.return
}

// -----

// CHECK: apu.parallel: there is no function absent
func.func @main(%x: memref<4xf32>) {
  apu.parallel %x kernel absent blocks 1 stage 1
  func.return
}

// -----

// CHECK: main does not take (index, memref<4xf32>)
func.func @main(%x: memref<4xf32>) {
  apu.parallel %x kernel main blocks 1 stage 1
  func.return
}

// -----

// CHECK: there is no dot product udot
func.func @main(%x: vector<4xi32>) {
  %y = apu.dot %x, %x, %x using udot : vector<4xi32>
  func.return
}

// -----

// CHECK: it reads whole groups of bytes into i32
func.func @main(%x: memref<4xf32>) {
  %y = apu.load_packed %x [0] : i32
  func.return
}
