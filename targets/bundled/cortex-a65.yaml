format: 1
name: cortex-a65
description: Arm Cortex-A65, with NEON and its dot product
cpu:
  isa: neon-dot
  l1_bytes: 32768
  l2_bytes: 262144
