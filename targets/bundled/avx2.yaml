format: 1
name: avx2
description: Any x86-64 processor with AVX2 and FMA
cpu:
  isa: avx2
  l1_bytes: 32768
  l2_bytes: 262144
