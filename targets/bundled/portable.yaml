format: 1
name: portable
description: Plain C for any processor
cpu:
  isa: portable
  l1_bytes: 32768
  l2_bytes: 262144
