// RUN: afe-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: tessellation.tessellate: the result must be tensor<80xui8>, not tensor<75xui8>
func.func @main(%x: tensor<1x5x5x3xi8>, %bytes: tensor<24xui8>) {
  %y = tessellation.tessellate %x : tensor<75xui8>
  func.return
}

// -----

// CHECK: tessellation.tessellate: a tile has up to four sizes, and none is negative
func.func @main(%x: tensor<1x5x5x3xi8>, %bytes: tensor<24xui8>) {
  %y = tessellation.tessellate %x tile [-1] : tensor<80xui8>
  func.return
}

// -----

// CHECK: tessellation.tessellate: channels are aligned or blocked, not packed
func.func @main(%x: tensor<1x5x5x3xi8>, %bytes: tensor<24xui8>) {
  %y = tessellation.tessellate %x channels packed : tensor<80xui8>
  func.return
}

// -----

// CHECK: tessellation.detessellate: expected a tensor<80xui8>
func.func @main(%x: tensor<1x5x5x3xi8>, %bytes: tensor<24xui8>) {
  %y = tessellation.detessellate %bytes : tensor<1x5x5x3xi8>
  func.return
}

// -----

// CHECK: tessellation.pack: the result must be tensor<99xui8>
func.func @main(%x: tensor<1x5x5x3xi8>, %bytes: tensor<24xui8>) {
  %y = tessellation.pack %x, %bytes : tensor<104xui8>
  func.return
}

// -----

// CHECK: tessellation.unpack: bytes 20 to 28 are not inside a section of 24
func.func @main(%x: tensor<1x5x5x3xi8>, %bytes: tensor<24xui8>) {
  %y = tessellation.unpack %bytes offset 20 : tensor<2xi32>
  func.return
}

// -----

// CHECK: ev.to_hwc16: HWC16 needs a multiple of 16 channels
func.func @main(%x: tensor<1x5x5x3xi8>, %bytes: tensor<24xui8>) {
  %y = ev.to_hwc16 %x : tensor<400xui8>
  func.return
}

// -----

// CHECK: ev.preprocess: preprocess takes a ui8 frame, and an f32 mean and std
func.func @main(%x: tensor<1x5x5x3xi8>, %bytes: tensor<24xui8>) {
  %y = ev.preprocess %x, %x, %x order [0] : tensor<1x2x2x1xf32>
  func.return
}

// -----

// CHECK: graph.get: the tuple has 1 items, so there is no item 1
func.func @main(%x: tensor<1x5x5x3xi8>, %bytes: tensor<24xui8>) {
  %y = graph.tuple %x
  %z = graph.get %y[1] : tensor<24xui8>
  func.return
}
