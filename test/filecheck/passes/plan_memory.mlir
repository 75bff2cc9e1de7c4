// RUN: afe-opt %s -p plan-memory | filecheck %s
// RUN: afe-opt %s -p 'plan-memory{max_memory=191}' --verify-diagnostics | filecheck %s --check-prefix LIMIT

func.func @copy(%block: index, %in: memref<16xf32>, %out: memref<16xf32>) {
  %tile = loop.alloc : memref<4xf32>
  %x = loop.load %tile [0] : f32 loc("inside")
  func.return
}

// CHECK-LABEL: @copy
// CHECK-NEXT:  loop.arena : memref<64xui8>

func.func @chain(%x: memref<16xf32>) {
  %a = loop.alloc : memref<16xf32>
  %b = loop.alloc : memref<16xf32>
  %c = loop.alloc : memref<16xf32>
  apu.parallel %x, %a kernel copy blocks 1 stage 1 loc("first")
  apu.parallel %a, %b kernel copy blocks 1 stage 1 loc("second")
  apu.parallel %b, %c kernel copy blocks 1 stage 1 loc("third")
  func.return
}

// CHECK-LABEL: @chain
// CHECK-NEXT:  %arena = loop.arena : memref<128xui8>
// CHECK-NEXT:  %a = loop.view %arena offset 0
// CHECK-NEXT:  %b = loop.view %arena offset 64
// CHECK-NEXT:  %c = loop.view %arena offset 0

// LIMIT:      needs 192 bytes (128 of arena and 64 of scratch), but the limit is 191
// LIMIT-NEXT: 64  arena    float32[16] from first
// LIMIT-NEXT: 64  arena    float32[16] from second
// LIMIT-NEXT: 16  scratch  float32[4] from inside

// The next trip reads %kept again, so %late cannot have its memory.
func.func @trips(%x: memref<16xf32>) {
  %kept = loop.alloc : memref<16xf32>
  %late = loop.alloc : memref<16xf32>
  apu.parallel %x, %kept kernel copy blocks 1 stage 1
  loop.for count 2 (%trip) {
    apu.parallel %kept, %x kernel copy blocks 1 stage 1
    apu.parallel %x, %late kernel copy blocks 1 stage 1
  }
  func.return
}

// CHECK-LABEL: @trips
// CHECK-NEXT:  loop.arena : memref<128xui8>
