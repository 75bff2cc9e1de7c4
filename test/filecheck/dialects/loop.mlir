// RUN: afe-opt %s --print-op-generic | afe-opt | filecheck %s

func.func @nest(%in: memref<64xf32>, %at: i64) {
  %sums = loop.local : memref<8xf32>
  %ones = loop.literal value 1.0 first 3 : vector<4xf32>
  %row = loop.lookup %at size 4 : index
  loop.for count 8 unroll 2 (%i) {
    %x = loop.load %in stride 2 first 3 [%row * 16 + (%i + 1) floordiv 2 - %i mod 4 + 3] : vector<4xf32>
    %one = loop.load %in [min(%i * 9, 63)] : f32
    %all = loop.splat %one : vector<4xf32>
    %new = loop.apply %x, %all, %ones function fma : vector<4xf32>
    %upper = loop.half %new part 1 : vector<2xf32>
    loop.prefetch %in [%i * 16 + 64]
    %inside = loop.index [0 - %i + 5] : i1
    loop.if %inside {
      loop.store %sums, %upper [%i]
    } else {
      loop.break
    }
  }
  func.return
}

// CHECK:      func.func @nest(%in: memref<64xf32>, %at: i64) {
// CHECK-NEXT:   %sums = loop.local : memref<8xf32>
// CHECK-NEXT:   %ones = loop.literal value 1.0 first 3 : vector<4xf32>
// CHECK-NEXT:   %row = loop.lookup %at size 4 : index
// CHECK-NEXT:   loop.for count 8 unroll 2 (%i) {
// CHECK-NEXT:     %x = loop.load %in stride 2 first 3 [%row * 16 + (%i + 1) floordiv 2 - %i mod 4 + 3] : vector<4xf32>
// CHECK-NEXT:     %one = loop.load %in [min(%i * 9, 63)] : f32
// CHECK-NEXT:     %all = loop.splat %one : vector<4xf32>
// CHECK-NEXT:     %new = loop.apply %x, %all, %ones function fma : vector<4xf32>
// CHECK-NEXT:     %upper = loop.half %new part 1 : vector<2xf32>
// CHECK-NEXT:     loop.prefetch %in [%i * 16 + 64]
// CHECK-NEXT:     %inside = loop.index [0 - %i + 5] : i1
// CHECK-NEXT:     loop.if %inside {
// CHECK-NEXT:       loop.store %sums, %upper [%i]
// CHECK-NEXT:     } else {
// CHECK-NEXT:       loop.break
// CHECK-NEXT:     }
// CHECK-NEXT:   }
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

func.func @buffers(%in: memref<2x2xf32>, %out: memref<2x2xf32>) {
  %arena = loop.arena : memref<64xui8>
  %whole = loop.view %arena offset 16 : memref<3x4xf32>
  %loose = loop.alloc : memref<3xf16>
  %weights = loop.weights [1, 2, 3] : memref<3xi8, #loop.layout<[2:4, 2:1]>>
  loop.border %whole before [1, 1] after [0, 1] fill -inf stage 1
  %x = loop.tensor %in : tensor<2x2xf32>
  loop.write %out, %x stage 1
  func.return
}

// CHECK:      func.func @buffers(%in: memref<2x2xf32>, %out: memref<2x2xf32>) {
// CHECK-NEXT:   %arena = loop.arena : memref<64xui8>
// CHECK-NEXT:   %whole = loop.view %arena offset 16 : memref<3x4xf32>
// CHECK-NEXT:   %loose = loop.alloc : memref<3xf16>
// CHECK-NEXT:   %weights = loop.weights [1, 2, 3] : memref<3xi8, #loop.layout<[2:4, 2:1]>>
// CHECK-NEXT:   loop.border %whole before [1, 1] after [0, 1] fill -inf stage 1
// CHECK-NEXT:   %x = loop.tensor %in : tensor<2x2xf32>
// CHECK-NEXT:   loop.write %out, %x stage 1
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

func.func @main(%x: tensor<2x2xf32>) {
  %y = loop.enter %x function buffers : tensor<2x2xf32>
  func.return
}

// CHECK:      func.func @main(%x: tensor<2x2xf32>) {
// CHECK-NEXT:   %y = loop.enter %x function buffers : tensor<2x2xf32>
// CHECK-NEXT:   func.return
// CHECK-NEXT: }
