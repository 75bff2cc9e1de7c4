// RUN: afe-opt %s --print-op-generic | afe-opt | filecheck %s

func.func @main(%x: tensor<1x5x5x3xi8>, %sums: tensor<1x2x2x16xi32>, %frame: tensor<1x6x8x3xui8>) -> tensor<1x5x5x3xi8> {
  %section = ev.stage 1 (%a = %x, %b = %sums, %c = %frame) -> tensor<656xui8> {
    %tiles = tessellation.tessellate %a tile [4, 0, 0] channels aligned : tensor<400xui8>
    %blocks = ev.to_hwc16 %b : tensor<256xui8>
    %again = ev.from_hwc16 %blocks : tensor<1x2x2x16xi32>
    %ones = graph.constant 1.0 : tensor<3xf32>
    %pixels = ev.preprocess %c, %ones, %ones order [2, 1, 0] : tensor<1x4x4x3xf32>
    %packed = tessellation.pack %tiles, %blocks : tensor<656xui8>
    graph.yield %packed
  }
  %pair = graph.tuple %x, %section
  %item = graph.get %pair[1] : tensor<656xui8>
  %y = mla.stage 2 (%ifm = %item) -> tensor<1x5x5x3xi8> attributes {inputs = #tessellation.ports<0 "x%221" tensor<1x5x5x3xi8> as "tiled:4x0x0+align_c16" in "ifm">} {
    %part = tessellation.unpack %ifm offset 0 : tensor<400xui8>
    %plain = tessellation.detessellate %part tile [4, 0, 0] channels aligned : tensor<1x5x5x3xi8>
    graph.yield %plain
  }
  func.return %y : tensor<1x5x5x3xi8>
}

// CHECK:      %section = ev.stage 1 (%a = %x, %b = %sums, %c = %frame) -> tensor<656xui8> {
// CHECK-NEXT:   %tiles = tessellation.tessellate %a tile [4, 0, 0] channels aligned : tensor<400xui8>
// CHECK-NEXT:   %blocks = ev.to_hwc16 %b : tensor<256xui8>
// CHECK-NEXT:   %again = ev.from_hwc16 %blocks : tensor<1x2x2x16xi32>
// CHECK:        %pixels = ev.preprocess %c, %ones, %ones order [2, 1, 0] : tensor<1x4x4x3xf32>
// CHECK-NEXT:   %packed = tessellation.pack %tiles, %blocks : tensor<656xui8>
// CHECK:      %pair = graph.tuple %x, %section
// CHECK-NEXT: %item = graph.get %pair[1] : tensor<656xui8>
// CHECK-NEXT: #tessellation.ports<0 "x%221" tensor<1x5x5x3xi8> as "tiled:4x0x0+align_c16" in "ifm">
// CHECK-NEXT:   %part = tessellation.unpack %ifm offset 0 : tensor<400xui8>
// CHECK-NEXT:   %plain = tessellation.detessellate %part tile [4, 0, 0] channels aligned : tensor<1x5x5x3xi8>
