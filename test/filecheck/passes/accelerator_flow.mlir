// RUN: afe-opt %s --target mlsoc -p 'lift-layers,partition{require=mla}' | filecheck %s --check-prefix STAGES
// RUN: afe-opt %s --target mlsoc -p 'lift-layers,partition{require=mla},insert-tessellation{tessellate="y=hwc16"},insert-pack{sections="first=z"}' | filecheck %s --check-prefix SECTIONS
// RUN: afe-opt %s --target mlsoc -p 'set-batch-size{batch_size=4},lift-layers,partition{require=mla},insert-tessellation,insert-pack,flatten-tuples,decompose,fuse' | filecheck %s --check-prefix FUSED

func.func @main(%x: tensor<1x32xf32>) -> (tensor<1x4xi8>, tensor<1x4xi32>) attributes {inputs = ["x"], outputs = ["y", "z"]} {
  %scale = graph.constant 0.5 : tensor<f32>
  %zero = graph.constant 0 : tensor<i8>
  %bias = graph.constant 3 : tensor<i32>
  %w = graph.constant 2 : tensor<32x4xi8>
  %v = graph.constant 5 : tensor<32x4xi8>
  %q = graph.quantize %x, %scale, %zero : tensor<1x32xi8>
  %sums = graph.matmul %q, %w : tensor<1x4xi32>
  %y = graph.requantize %sums, %bias, %scale zero 0 low -128 high 127 : tensor<1x4xi8>
  %z = graph.matmul %q, %v : tensor<1x4xi32>
  func.return %y, %z : tensor<1x4xi8>, tensor<1x4xi32>
}

// STAGES:      afe.reasons = {{.*}}["ev", "quantize", "the MLA has no quantize (mlsoc.yaml:{{[0-9]+}})"]
// STAGES:      ev.stage 1
// STAGES:        graph.quantize
// STAGES:      mla.stage 2 {{.*}} -> tuple<tensor<1x1x1x4xi8>, tensor<1x1x1x4xi32>>
// STAGES:        graph.conv
// STAGES:        graph.requantize
// STAGES:        graph.conv
// STAGES-NEXT:   graph.tuple
// STAGES:      graph.get {{.*}}[0]
// STAGES-NEXT: graph.get {{.*}}[1]
// STAGES-NEXT: ev.stage 3

// SECTIONS:      ev.stage 1
// SECTIONS:        tessellation.tessellate {{.*}} : tensor<32xui8>
// SECTIONS:      mla.stage 2 {{.*}}outputs = #tessellation.ports<1 "z" tensor<1x1x1x4xi32> as "tiled" in "first", 0 "y" tensor<1x1x1x4xi8> as "hwc16" in "ofm">
// SECTIONS-NEXT:   tessellation.detessellate
// SECTIONS:      graph.get {{.*}}[0] : tensor<16xui8>
// SECTIONS-NEXT: graph.get {{.*}}[1] : tensor<16xui8>
// SECTIONS-NEXT: ev.stage 3
// SECTIONS-NEXT:   ev.from_hwc16 {{.*}} : tensor<1x1x1x16xi8>
// SECTIONS-NEXT:   graph.slice {{.*}} : tensor<1x1x1x4xi8>
// SECTIONS-NEXT:   tessellation.detessellate {{.*}} : tensor<1x1x1x4xi32>

// Quantizing and tessellating are one kernel.
// FUSED:      ev.stage 1 {{.*}} -> tensor<128xui8>
// FUSED:        ev.kernel
// FUSED-NOT:    ev.kernel
// FUSED:      mla.stage 2 {{.*}} -> tensor<128xui8>
// FUSED:        tessellation.pack
// FUSED-NOT:  graph.get
// FUSED:      ev.stage 3 {{.*}} -> tensor<4x4xi8>, tensor<4x4xi32>
