// RUN: afe-opt %s --print-op-generic | afe-opt | filecheck %s

// Numbers come back bit for bit, and large constants are named by their digest.
func.func @constants() {
  %special = graph.constant [inf, -inf, nan, -0.0, nan(0xffc00001), 1.0e-45, 0.1] : tensor<7xf32>
  %half = graph.constant [6.55e+04, 6.0e-08] : tensor<2xf16>
  %wide = graph.constant [-9223372036854775808, 9223372036854775807] : tensor<2xi64>
  %splat = graph.constant -0.0 : tensor<100x100xf64>
  %empty = graph.constant [] : tensor<0x3xui8>
  %large = graph.constant "0123456789abcdef0123456789abcdef" : tensor<9x9xf32>
  func.return
}

// CHECK:      func.func @constants() {
// CHECK-NEXT:   %special = graph.constant [inf, -inf, nan, -0.0, nan(0xffc00001), 1.0e-45, 0.1] : tensor<7xf32>
// CHECK-NEXT:   %half = graph.constant [6.55e+04, 6.0e-08] : tensor<2xf16>
// CHECK-NEXT:   %wide = graph.constant [-9223372036854775808, 9223372036854775807] : tensor<2xi64>
// CHECK-NEXT:   %splat = graph.constant -0.0 : tensor<100x100xf64>
// CHECK-NEXT:   %empty = graph.constant [] : tensor<0x3xui8>
// CHECK-NEXT:   %large = graph.constant "0123456789abcdef0123456789abcdef" : tensor<9x9xf32>
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

func.func @elementwise(%x: tensor<2x3xf32>, %row: tensor<3xf32>) {
  %sum = graph.add %x, %row : tensor<2x3xf32> loc("/caf%C3%A9/%22sum%22")
  %less = graph.less %x, %sum : tensor<2x3xi1> loc(fused["a", "b"])
  %chosen = graph.select %less, %x, %row : tensor<2x3xf32> loc("kernel.py":3:0)
  %bytes = graph.cast %x : tensor<2x3xui8>
  %bits = graph.bitcast %x : tensor<2x3xi32>
  func.return
}

// CHECK:      func.func @elementwise(%x: tensor<2x3xf32>, %row: tensor<3xf32>) {
// CHECK-NEXT:   %sum = graph.add %x, %row : tensor<2x3xf32> loc("/caf%C3%A9/%22sum%22")
// CHECK-NEXT:   %less = graph.less %x, %sum : tensor<2x3xi1> loc(fused["a", "b"])
// CHECK-NEXT:   %chosen = graph.select %less, %x, %row : tensor<2x3xf32> loc("kernel.py":3:0)
// CHECK-NEXT:   %bytes = graph.cast %x : tensor<2x3xui8>
// CHECK-NEXT:   %bits = graph.bitcast %x : tensor<2x3xi32>
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

func.func @movement(%x: tensor<2x3xf32>, %at: tensor<2x5xi64>) {
  %flat = graph.reshape %x : tensor<6xf32>
  %turned = graph.transpose %x axes [1, 0] : tensor<3x2xf32>
  %many = graph.broadcast %x : tensor<4x2x3xf32>
  %part = graph.slice %x starts [1, 2] steps [1, -2] : tensor<1x2xf32>
  %padded = graph.pad %x before [0, 1] after [2, 0] fill -inf : tensor<4x4xf32>
  %joined = graph.concat %x, %x axis 1 : tensor<2x6xf32>
  %picked = graph.gather %x, %at axis 1 : tensor<2x5xf32>
  func.return
}

// CHECK:      func.func @movement(%x: tensor<2x3xf32>, %at: tensor<2x5xi64>) {
// CHECK-NEXT:   %flat = graph.reshape %x : tensor<6xf32>
// CHECK-NEXT:   %turned = graph.transpose %x axes [1, 0] : tensor<3x2xf32>
// CHECK-NEXT:   %many = graph.broadcast %x : tensor<4x2x3xf32>
// CHECK-NEXT:   %part = graph.slice %x starts [1, 2] steps [1, -2] : tensor<1x2xf32>
// CHECK-NEXT:   %padded = graph.pad %x before [0, 1] after [2, 0] fill -inf : tensor<4x4xf32>
// CHECK-NEXT:   %joined = graph.concat %x, %x axis 1 : tensor<2x6xf32>
// CHECK-NEXT:   %picked = graph.gather %x, %at axis 1 : tensor<2x5xf32>
// CHECK-NEXT:   func.return
// CHECK-NEXT: }

func.func @reductions(%x: tensor<1x6x6x4xf32>, %w: tensor<3x3x2x8xf32>, %a: tensor<5x2x3xui8>, %b: tensor<3x4xi8>) {
  %conv = graph.conv %x, %w strides [2, 1] dilations [1, 2] before [1, 0] after [1, 0] groups 2 fill 0.0 : tensor<1x3x2x8xf32>
  %product = graph.matmul %a, %b : tensor<5x2x4xi32>
  %sum = graph.reduce %x axes [1, 2] by add : tensor<1x1x1x4xf32>
  %pool = graph.pool %b sizes [2, 1] strides [2, 1] dilations [1, 1] before [1, 0] after [0, 0] by max : tensor<2x4xi8>
  %chances = graph.softmax %x axis 3 : tensor<1x6x6x4xf32>
  %planes = graph.winograd_input %x tile [2, 2] window [3, 3] strides [1, 1] : tensor<4x4x1x2x2x4xf32>
  %image = graph.winograd_output %planes tile [2, 2] window [3, 3] strides [1, 1] : tensor<1x3x4x4xf32>
  func.return
}

// CHECK:      func.func @reductions(%x: tensor<1x6x6x4xf32>, %w: tensor<3x3x2x8xf32>, %a: tensor<5x2x3xui8>, %b: tensor<3x4xi8>) {
// CHECK-NEXT:   %conv = graph.conv %x, %w strides [2, 1] dilations [1, 2] before [1, 0] after [1, 0] groups 2 fill 0.0 : tensor<1x3x2x8xf32>
// CHECK-NEXT:   %product = graph.matmul %a, %b : tensor<5x2x4xi32>
// CHECK-NEXT:   %sum = graph.reduce %x axes [1, 2] by add : tensor<1x1x1x4xf32>
// CHECK-NEXT:   %pool = graph.pool %b sizes [2, 1] strides [2, 1] dilations [1, 1] before [1, 0] after [0, 0] by max : tensor<2x4xi8>
// CHECK-NEXT:   %chances = graph.softmax %x axis 3 : tensor<1x6x6x4xf32>
// CHECK-NEXT:   %planes = graph.winograd_input %x tile [2, 2] window [3, 3] strides [1, 1] : tensor<4x4x1x2x2x4xf32>
// CHECK-NEXT:   %image = graph.winograd_output %planes tile [2, 2] window [3, 3] strides [1, 1] : tensor<1x3x4x4xf32>
// CHECK-NEXT:   func.return
// CHECK-NEXT: }
